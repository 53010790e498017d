import { scaleLinear } from 'd3-scale';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';

import { seconds } from '../../format';
import type { Report, Variant } from '../../generated/model';
import { traceDocument } from '../../report/documents';
import { isGenerated } from '../../report/kernels';
import { counts } from '../../report/status';
import { lanesOf, type Lane, type Launch } from '../../report/timeline';
import { extent, largest } from '../../scale';
import { DownloadButton, IconButton } from '../../widgets/buttons';
import { Section } from '../../widgets/parts';
import { KernelName } from '../kernels/row';
import { describeLaunch, LaneView } from './lane';

const ZOOM_STEP = 4;
const MOST_ZOOM = 1024;

interface Props {
  report: Report;
  variant: Variant;
  /** Open one of the variant's kernels, by its index. */
  onKernel: (index: number) => void;
}

/** When each kernel of one step ran, eager above compiled. */
export function StepTimeline(props: Props) {
  const { report, variant } = props;
  const lanes = useMemo(() => lanesOf(report, variant), [report, variant]);
  if (lanes.length === 0) return null;
  return (
    <Section title="Timeline" hint="One profiled step, with the profiler's own cost taken out.">
      <Lanes key={variant} {...props} lanes={lanes} />
    </Section>
  );
}

function Lanes({ report, variant, onKernel, lanes }: Props & { lanes: Lane[] }) {
  const full_us = largest(lanes.map((lane) => lane.shown_us));
  const scroller = useRef<HTMLDivElement>(null);
  const [zoom, setZoom] = useState(1);
  /** Shares of the whole axis: where the view starts, and where a zoom is to start it. */
  const [from, setFrom] = useState(0);
  const wanted = useRef(0);
  const [pointed, setPointed] = useState<Launch | null>(null);

  function scrollTo(share: number) {
    const element = scroller.current;
    if (element) element.scrollLeft = share * element.scrollWidth;
  }
  useLayoutEffect(() => scrollTo(wanted.current), [zoom]);

  /** About the given launch; or else the view keeps its start, where both lanes have kernels. */
  function zoomBy(steps: number, about?: Launch) {
    const next = Math.min(MOST_ZOOM, Math.max(1, zoom * ZOOM_STEP ** steps));
    const start = about ? about.start_us / full_us - 0.5 / next : from;
    wanted.current = Math.max(0, Math.min(start, 1 - 1 / next));
    setFrom(wanted.current);
    setZoom(next);
  }
  function reveal(launch: Launch) {
    const at = launch.start_us / full_us;
    if (at < from || at > from + 0.95 / zoom) scrollTo(at - 0.5 / zoom);
    setPointed(launch);
  }

  const [start_us, span_us] = [from * full_us, full_us / zoom];
  const axis = scaleLinear([start_us, start_us + span_us], [0, 1]);
  const ticks = axis.ticks(3).filter((tick) => axis(tick) > 0.2);
  return (
    <div class="timeline" role="group" aria-label="Timeline">
      <div
        class="lanes"
        ref={scroller}
        onScroll={({ currentTarget: { scrollLeft, scrollWidth } }) =>
          setFrom(scrollLeft / scrollWidth)
        }
      >
        <div style={{ width: `${zoom * 100}%` }}>
          {lanes.map((lane) => (
            <LaneView
              key={lane.side}
              {...{ lane, variant, full_us, onKernel }}
              onPoint={setPointed}
              onStep={reveal}
              onZoom={zoomBy}
            />
          ))}
        </div>
      </div>
      <div class="axis" aria-hidden="true">
        <span>{from === 0 && '0'}</span>
        {ticks.map((tick) => (
          <span key={tick} style={{ left: extent(axis(tick), 1) }}>
            {tickLabel(tick, axis.tickFormat(3))}
          </span>
        ))}
      </div>
      <div class="timeline-footer">
        <p class="grow muted">
          {pointed ? (
            <>
              <KernelName name={pointed.name} />
              <span>{describeLaunch(pointed)}</span>
            </>
          ) : (
            <Legend variant={variant} />
          )}
        </p>
        <div class="actions">
          <IconButton icon="plus" label="Zoom in" onClick={() => zoomBy(1)} />
          <IconButton icon="minus" label="Zoom out" onClick={() => zoomBy(-1)} />
          <DownloadButton
            label="Save for Perfetto"
            labelled
            document={() => traceDocument(report, lanes)}
          />
        </div>
      </div>
    </div>
  );
}

function Legend({ variant }: { variant: Variant }) {
  const kernels = variant.timeline && counts(variant) ? variant.kernels : [];
  return (
    <>
      {kernels.some(isGenerated) && <span class="key compiled">generated</span>}
      {!kernels.every(isGenerated) && <span class="key library">library</span>}
      <span>In a gap, no kernel runs.{kernels.length > 0 && ' Click a bar for its code.'}</span>
    </>
  );
}

/** Three digits cannot tell the ticks of a close view apart. */
function tickLabel(tick_us: number, exact: (tick: number) => string): string {
  const isRound = Number(tick_us.toPrecision(3)) === tick_us;
  return isRound ? seconds(tick_us / 1e6) : `${exact(tick_us)}\u00a0µs`;
}
