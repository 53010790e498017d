import { scaleLinear } from 'd3-scale';

import { count, errorShare, orDash, ratio, seconds } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Report, Timing, Variant } from '../../generated/model';
import {
  baselineName,
  counts,
  intervalOf,
  speedupOf,
  STATUS_LABELS,
  whyNoSpeedup,
  toneOf,
} from '../../report/status';
import { extent, largest } from '../../scale';

const MOST_DOTS = 120;

interface Props {
  report: Report;
  chosen: Variant | undefined;
  onChoose: (variant: Variant) => void;
}

/** Eager and each variant, in rank order: a bar to the median and a dot for each sample. */
export function TimingChart({ report, chosen, onChoose }: Props) {
  const { eager, as_typed: typed, variants } = report;
  const isRanking = variants.length > 1;
  if (eager?.median_s == null && !isRanking) return null;
  // One slow sample must not squeeze the bars, so the axis stops at 1.5 times the slowest median.
  const ends = [eager, typed, ...variants].map((timing) => {
    const median = timing?.median_s ?? 0;
    return Math.max(median, Math.min(largest(timing?.samples_s ?? []), 1.5 * median));
  });
  const axis = scaleLinear([0, largest(ends)], [0, 1]).nice(4);
  const full = axis.domain()[1] ?? 0;
  const isTypedWrong = typed?.accuracy?.passed === false;

  return (
    <div
      class="timing"
      role="table"
      aria-label={report.baseline === 'original' ? 'Time per call' : 'Time per step'}
    >
      {eager && (
        <div role="row">
          <span role="rowheader">{baselineName(report)}</span>
          <Samples timing={eager} full={full} kind="eager" />
          <span role="cell" class="gain muted">
            {report.baseline !== 'as_typed' && 'baseline'}
          </span>
        </div>
      )}
      {typed && (
        <div role="row">
          <span role="rowheader">{LABELS.baseline.as_typed}</span>
          <Samples timing={typed} full={full} kind={isTypedWrong ? 'void' : 'eager'} />
          <span role="cell" class="gain muted">
            {report.baseline === 'as_typed' && 'baseline'}
            {isTypedWrong && <small class="bad">{STATUS_LABELS.mismatch}</small>}
          </span>
        </div>
      )}
      {variants.map((variant, i) => (
        <div role="row" key={i} class={isRanking && variant === chosen ? 'chosen' : undefined}>
          <span role="rowheader" title={variant.label}>
            {isRanking ? (
              <button
                type="button"
                class="link"
                aria-pressed={variant === chosen}
                onClick={() => onChoose(variant)}
              >
                {variant.label}
              </button>
            ) : (
              variant.label
            )}
          </span>
          <Samples timing={variant} full={full} kind={counts(variant) ? 'compiled' : 'void'} />
          <Gain variant={variant} />
        </div>
      ))}
      {full > 0 && (
        <div class="axis" aria-hidden="true">
          {axis.ticks(3).map((tick) => (
            <span key={tick} style={{ left: extent(tick, full) }}>
              {tick === 0 ? '0' : seconds(tick)}
            </span>
          ))}
        </div>
      )}
    </div>
  );
}

function Samples({ timing, full, kind }: { timing: Timing; full: number; kind: string }) {
  const { median_s, samples_s } = timing;
  const every = Math.ceil(samples_s.length / MOST_DOTS);
  const dots = samples_s.filter((sample, i) => i % every === 0 && sample <= full);
  const label = `Median ${orDash(median_s, seconds)} of ${count(samples_s.length, 'sample')}`;
  return (
    <>
      <span role="cell" class="plot">
        {median_s !== null && (
          <span role="img" aria-label={label} title={label}>
            <span class={`bar ${kind}`} style={{ width: extent(median_s, full) }} />
            <svg>
              {dots.map((sample, i) => (
                <circle key={i} cx={extent(sample, full)} cy={`${20 + ((i * 37) % 61)}%`} r="1.5" />
              ))}
            </svg>
          </span>
        )}
      </span>
      <span role="cell" class="median">
        {orDash(median_s, seconds)}
      </span>
    </>
  );
}

function Gain({ variant }: { variant: Variant }) {
  const speedup = speedupOf(variant);
  const interval = intervalOf(variant)?.map((end) => end.toFixed(2));
  return (
    <span role="cell" class="gain">
      <strong class={toneOf(variant)}>
        {speedup === null ? whyNoSpeedup(variant) : ratio(speedup)}
      </strong>
      {interval && (
        <span class="muted extra" title="The 95% interval">
          {' '}
          {interval.join('–')}
        </span>
      )}
      {speedup !== null && variant.verdict === 'inconclusive' && <small>inconclusive</small>}
      {speedup !== null && variant.accuracy?.traded_error != null && (
        <small>error {errorShare(variant.accuracy.traded_error)}</small>
      )}
      {speedup !== null && variant.accuracy?.passed !== true && (
        <small>{LABELS.check.unchecked}</small>
      )}
    </span>
  );
}
