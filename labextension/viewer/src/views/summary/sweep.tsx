import { scaleLinear, scalePoint } from 'd3-scale';

import { count, dotted, orDash, ratio, seconds } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Report, Sweep, SweepPoint, SweepResult } from '../../generated/model';
import { intervalOf, isUnchecked, speedupOf, STATUS_LABELS, toneOf } from '../../report/status';
import { largest } from '../../scale';
import { Section } from '../../widgets/parts';
import { Table, type Column } from '../../widgets/table';

const HEIGHT = 190;
const SERIES_STYLES = 5;
const MOST_X_LABELS = 8;

/** Speed-up against the swept variable. Above the line at 1×, compiling pays. */
export function SweepChart({ sweep, report }: { sweep: Sweep; report: Report }) {
  const baseline = LABELS.baseline[report.baseline];
  const labels = [...new Set(sweep.points.flatMap((p) => p.results.map((each) => each.label)))];
  const columns: Column<SweepPoint>[] = [
    {
      title: sweep.name,
      cell: ({ value, error }) => (
        <>
          {String(value)}
          {error && <small class="bad">{error}</small>}
        </>
      ),
    },
    {
      title: baseline.replace(/^./, (first) => first.toUpperCase()),
      kind: 'figure',
      cell: (point) => orDash(point.as_typed_median_s ?? point.eager_median_s, seconds),
    },
    ...labels.map((label): Column<SweepPoint> => ({
      title: label,
      kind: 'figure',
      cell: (point) => <Result result={resultOf(point, label)} />,
    })),
  ];
  return (
    <Section
      title={`Speed-up against ${sweep.name}`}
      hint={sweep.summary === report.summary ? '' : sweep.summary}
    >
      <Plot sweep={sweep} labels={labels} baseline={baseline} />
      <ul class="legend" aria-hidden="true">
        {labels.map((label, i) => (
          <li key={label} class={`series-${i % SERIES_STYLES}`}>
            <svg>
              <line x1="0" x2="100%" y1="50%" y2="50%" />
            </svg>
            {label}
          </li>
        ))}
      </ul>
      <div class="scrolls" tabIndex={0}>
        <Table label="Sweep" columns={columns} rows={sweep.points} />
      </div>
    </Section>
  );
}

function resultOf(point: SweepPoint, label: string): SweepResult | undefined {
  return point.results.find((result) => result.label === label);
}

function Result({ result }: { result: SweepResult | undefined }) {
  if (!result) return <>–</>;
  const speedup = speedupOf(result);
  return (
    <span title={result.summary}>
      <strong class={toneOf(result)}>
        {speedup === null ? STATUS_LABELS[result.status] : ratio(speedup)}
      </strong>
      <small>
        {dotted(
          result.verdict === 'inconclusive' && 'inconclusive',
          isUnchecked(result) && LABELS.check.unchecked,
          result.median_s !== null && seconds(result.median_s),
          result.compiles !== null && count(result.compiles, 'compile'),
        )}
      </small>
    </span>
  );
}

interface PlotProps {
  sweep: Sweep;
  labels: string[];
  baseline: string;
}

/** Horizontal places are percentages, so the chart fits any width without being measured. */
function Plot({ sweep: { name, points }, labels, baseline }: PlotProps) {
  const results = points.flatMap((point) => point.results);
  const top = largest([1.2, ...results.map((each) => intervalOf(each)?.[1] ?? speedupOf(each))]);
  const y = scaleLinear([0, top], [HEIGHT - 24, 8]).nice(4);
  const across = scalePoint(points.keys(), [0, 100]).padding(0.4);
  const x = (i: number) => `${across(i) ?? 0}%`;
  const every = Math.ceil(points.length / MOST_X_LABELS);

  return (
    <svg class="sweep" height={HEIGHT} role="img" aria-label={`Speed-up against ${name}`}>
      {y.ticks(4).map((tick) => (
        <g key={tick}>
          <line class="grid" x1="0" x2="100%" y1={y(tick)} y2={y(tick)} />
          <text x="-6" y={y(tick) + 4} text-anchor="end">
            {tick}×
          </text>
        </g>
      ))}
      <line class="baseline" x1="0" x2="100%" y1={y(1)} y2={y(1)} />
      <text x="100%" y={y(1) + 13} text-anchor="end">
        {baseline}
      </text>
      {points.map(
        (point, i) =>
          i % every === 0 && (
            <text key={i} x={x(i)} y={HEIGHT - 6} text-anchor="middle">
              {String(point.value)}
            </text>
          ),
      )}
      {labels.map((label, series) => {
        const line = points.map((point) => resultOf(point, label));
        const heights = line.map((result) => (result ? speedupOf(result) : null));
        return (
          <g key={label} class={`series-${series % SERIES_STYLES}`}>
            {line.map((result, i) => {
              const [here, next] = [heights[i], heights[i + 1]];
              if (!result || here == null) return null;
              const [low, high] = intervalOf(result) ?? [here, here];
              return (
                <g key={i}>
                  {next != null && <line x1={x(i)} y1={y(here)} x2={x(i + 1)} y2={y(next)} />}
                  <line class="interval" x1={x(i)} x2={x(i)} y1={y(low)} y2={y(high)} />
                  <circle cx={x(i)} cy={y(here)} r="3.5">
                    <title>{dotted(label, result.summary)}</title>
                  </circle>
                </g>
              );
            })}
          </g>
        );
      })}
    </svg>
  );
}
