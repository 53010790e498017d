/** One profiled step as lanes of launches, eager above compiled. */
import type { Report, Timeline, Variant } from '../generated/model';
import { baselineName } from './status';

export interface Launch {
  name: string;
  start_us: number;
  end_us: number;
  /** How long nothing had run when it started. */
  gap_us: number;
  /** An index into the variant's kernels. */
  kernel: number | null;
}

export interface Lane {
  side: 'eager' | 'compiled';
  label: string;
  /** In order of their starts. */
  launches: Launch[];
  end_us: number;
  /** The time in which at least one kernel ran. */
  busy_us: number;
  left_out: number;
  /** Where its drawing ends. That is before `end_us` if launches are left out. */
  shown_us: number;
}

function laneOf(timeline: Timeline, kernels: number): Omit<Lane, 'side' | 'label' | 'shown_us'> {
  const { names, name_indexes, starts_us, durations_us, kernel_indexes, left_out } = timeline;
  const launches = starts_us
    .flatMap((start, i): Launch | [] => {
      const [index = -1, duration] = [name_indexes[i], durations_us[i]];
      const [name, kernel = -1] = [names[index], kernel_indexes[index]];
      if (name === undefined || duration === undefined) return [];
      const start_us = Math.max(0, start);
      const end_us = start_us + Math.max(0, duration);
      const isListed = kernel >= 0 && kernel < kernels;
      return { name, start_us, end_us, gap_us: 0, kernel: isListed ? kernel : null };
    })
    .sort((a, b) => a.start_us - b.start_us);
  let [reached_us, busy_us] = [0, 0];
  for (const launch of launches) {
    launch.gap_us = Math.max(0, launch.start_us - reached_us);
    busy_us += Math.max(0, launch.end_us - Math.max(reached_us, launch.start_us));
    reached_us = Math.max(reached_us, launch.end_us);
  }
  return { launches, end_us: Math.max(timeline.end_us, reached_us), busy_us, left_out };
}

export function lanesOf(report: Report, variant: Variant): Lane[] {
  const sides = [
    ['eager', baselineName(report), report.eager?.timeline, 0],
    ['compiled', variant.label, variant.timeline, variant.kernels.length],
  ] as const;
  const lanes = sides
    .flatMap(([side, label, timeline, kernels]) =>
      timeline ? { side, label, ...laneOf(timeline, kernels) } : [],
    )
    .filter((lane) => lane.launches.length > 0 && lane.end_us > 0);
  const share = Math.min(...lanes.map(readableShare));
  return lanes.map((lane) => firstPart(lane, share));
}

/** Of a step that is not all there, only this many launches are drawn: a token or two. */
const READABLE = 600;

function readableShare({ launches, left_out, end_us }: Omit<Lane, 'shown_us'>): number {
  const last = launches[READABLE - 1] ?? launches.at(-1);
  return left_out > 0 && last ? last.end_us / end_us : 1;
}

/** Every lane shows the same share of its step, so that the faster one is the shorter. */
function firstPart(lane: Omit<Lane, 'shown_us'>, share: number): Lane {
  const shown_us = lane.end_us * share;
  if (share >= 1) return { ...lane, shown_us };
  const launches = lane.launches.filter((each, i) => i === 0 || each.start_us < shown_us);
  const idle_us = launches.reduce((sum, launch) => sum + launch.gap_us, 0);
  const busy_us = (launches.at(-1)?.end_us ?? 0) - idle_us;
  const left_out = lane.left_out + lane.launches.length - launches.length;
  return { ...lane, launches, busy_us, left_out, shown_us };
}

/** The index of the launch at a time, or else of the nearest within reach. */
export function launchAt({ launches }: Lane, time_us: number, reach_us: number): number | null {
  let [best, least] = [null as number | null, reach_us];
  launches.forEach(({ start_us, end_us }, i) => {
    const distance = Math.max(0, start_us - time_us, time_us - end_us);
    if (distance <= least) [best, least] = [i, distance];
  });
  return best;
}
