import { useMemo, useState } from 'preact/hooks';

import { count, dotted, percent, seconds, whole } from '../../format';
import type { Variant } from '../../generated/model';
import { isGenerated } from '../../report/kernels';
import { counts } from '../../report/status';
import { launchAt, type Lane, type Launch } from '../../report/timeline';
import { extent } from '../../scale';

/** How far from a bar a pointer may be: most bars are thinner than a pixel. */
const REACH_PX = 6;
const WIDTH = 10_000;
const ZOOM_KEYS: Partial<Record<string, number>> = { '+': 1, '=': 1, '-': -1 };

interface Props {
  lane: Lane;
  variant: Variant;
  full_us: number;
  onPoint: (launch: Launch | null) => void;
  /** The keyboard has moved to a launch. */
  onStep: (launch: Launch) => void;
  onZoom: (steps: number, about?: Launch) => void;
  onKernel: (index: number) => void;
}

export function describeLaunch({ start_us, end_us, gap_us }: Launch): string {
  const gap = gap_us > 0 ? `after a gap of ${seconds(gap_us / 1e6)}` : 'with no gap';
  return `${seconds((end_us - start_us) / 1e6)}, ${gap}`;
}

/** One lane's bars. Each kind is a single path, so that thousands cost what a few do. */
export function LaneView({ lane, variant, full_us, onPoint, onStep, onZoom, onKernel }: Props) {
  const { launches, label, left_out, shown_us } = lane;
  const [index, setIndex] = useState(0);
  const current = launches[index];
  const paths = useMemo(() => pathsOf(lane, variant, full_us), [lane, variant, full_us]);

  function pointAt({ clientX, currentTarget }: MouseEvent): Launch | undefined {
    const { left, width } = (currentTarget as Element).getBoundingClientRect();
    const pixel_us = full_us / width;
    const found = launchAt(lane, (clientX - left) * pixel_us, REACH_PX * pixel_us);
    if (found !== null) setIndex(found);
    const launch = launches[found ?? -1];
    onPoint(launch ?? null);
    return launch;
  }
  function open(launch: Launch | undefined) {
    if (launch?.kernel != null) onKernel(launch.kernel);
  }
  function onKeyDown(event: KeyboardEvent) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const page = Math.ceil(launches.length / 20);
    const moves: Partial<Record<string, number>> = {
      ArrowRight: index + 1,
      ArrowLeft: index - 1,
      PageDown: index + page,
      PageUp: index - page,
      Home: 0,
      End: launches.length - 1,
    };
    const [to, steps] = [moves[event.key], ZOOM_KEYS[event.key]];
    if (to !== undefined) {
      const next = Math.max(0, Math.min(to, launches.length - 1));
      setIndex(next);
      if (launches[next]) onStep(launches[next]);
    } else if (steps) onZoom(steps, current);
    else if (event.key === 'Enter' && !event.shiftKey) open(current);
    else return;
    event.preventDefault();
  }

  const launched = count(launches.length, 'launch', 'launches');
  return (
    <>
      <p class="lane-title">
        <strong>{label}</strong>{' '}
        <span class="muted">
          {dotted(
            left_out > 0
              ? `the first ${launched}, of ${whole(launches.length + left_out)}`
              : launched,
            `busy ${percent(Math.min(1, lane.busy_us / (shown_us || 1)))} of ${seconds(shown_us / 1e6)}`,
          )}
        </span>
      </p>
      <div
        class={current?.kernel != null ? 'lane opens' : 'lane'}
        role="slider"
        tabIndex={0}
        aria-label={`Launches: ${label}`}
        aria-valuemin={1}
        aria-valuemax={launches.length}
        aria-valuenow={index + 1}
        aria-valuetext={current && `${current.name}, ${describeLaunch(current)}`}
        onMouseMove={pointAt}
        onMouseLeave={() => onPoint(null)}
        onClick={(event) => open(pointAt(event))}
        onFocus={() => onPoint(current ?? null)}
        onBlur={() => onPoint(null)}
        onKeyDown={onKeyDown}
      >
        <span class="idle" style={{ width: extent(shown_us, full_us) }} />
        <svg viewBox={`0 0 ${WIDTH} 1`} preserveAspectRatio="none">
          {[...paths].map(([kind, d]) => (
            <path key={kind} class={kind} d={d} />
          ))}
        </svg>
        {current && (
          <span
            class="cursor"
            style={{
              left: extent(current.start_us, full_us),
              width: extent(current.end_us - current.start_us, full_us),
            }}
          />
        )}
      </div>
    </>
  );
}

function pathsOf({ side, launches }: Lane, variant: Variant, full_us: number) {
  function kindOf(launch: Launch): string {
    const kernel = variant.kernels[launch.kernel ?? -1];
    if (side === 'compiled' && !counts(variant)) return 'void';
    return !kernel ? 'eager' : isGenerated(kernel) ? 'compiled' : 'library';
  }
  const x = (time_us: number) => ((WIDTH * time_us) / full_us).toFixed(3);
  const paths = new Map<string, string>();
  for (const launch of launches) {
    const [kind, left] = [kindOf(launch), x(launch.start_us)];
    paths.set(kind, `${paths.get(kind) ?? ''}M${left} 0H${x(launch.end_us)}V1H${left}z`);
  }
  return paths;
}
