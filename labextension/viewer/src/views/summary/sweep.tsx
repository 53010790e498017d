import { scaleLinear, scalePoint } from 'd3-scale';

import { capitalized, dotted, orDash, ratio, seconds, whole } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Report, Sweep, SweepPoint, SweepResult } from '../../generated/model';
import {
  counts,
  intervalOf,
  isUnchecked,
  speedupOf,
  STATUS_LABELS,
  toneOf,
  whyNoSpeedup,
} from '../../report/status';
import { largest } from '../../scale';
import { Section } from '../../widgets/parts';
import { Sentence } from '../../widgets/sentence';
import { Table, type Column } from '../../widgets/table';

const HEIGHT = 190;
const SERIES_STYLES = 5;
const MOST_X_LABELS = 8;

interface Row {
  point: SweepPoint;
  result?: SweepResult;
}

/** Speed-up against the swept variable. Above the line at 1×, compiling pays. */
export function SweepChart({ sweep, report }: { sweep: Sweep; report: Report }) {
  const baseline = LABELS.baseline[report.baseline];
  const labels = [...new Set(sweep.points.flatMap((p) => p.results.map((each) => each.label)))];
  const rows = sweep.points.flatMap((point): Row[] =>
    point.results.length > 0 ? point.results.map((result) => ({ point, result })) : [{ point }],
  );
  const columns: Column<Row>[] = [
    { title: sweep.name, cell: (row) => <Point row={row} isNamed={labels.length > 1} /> },
    {
      title: capitalized(baseline),
      kind: 'figure extra',
      cell: ({ point }) => orDash(point.as_typed_median_s ?? point.eager_median_s, seconds),
    },
    { title: 'Time', kind: 'figure', cell: ({ result }) => orDash(result?.median_s, seconds) },
    { title: 'Speed-up', kind: 'figure', cell: ({ result }) => <Result result={result} /> },
    {
      title: 'Compiles',
      kind: 'figure extra',
      cell: ({ result }) => orDash(result?.compiles, whole),
    },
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
        {sweep.points.some(hasFailed) && <li class="bad">✕ {STATUS_LABELS.failed}</li>}
      </ul>
      <Table
        label="Sweep"
        columns={columns}
        rows={rows}
        few={Math.max(15, rows.findLastIndex(({ point }) => hasFailed(point)) + 1)}
      />
    </Section>
  );
}

function resultOf(point: SweepPoint, label: string): SweepResult | undefined {
  return point.results.find((result) => result.label === label);
}

function hasFailed({ error, results }: SweepPoint): boolean {
  return error !== null || results.length === 0 || !results.every(counts);
}

function Point({ row: { point, result }, isNamed }: { row: Row; isNamed: boolean }) {
  const failure = point.error ?? (result && !counts(result) && result.summary);
  return (
    <>
      {String(point.value)} {isNamed && <span class="muted">{result?.label}</span>}
      {failure && (
        <small class="bad">
          <Sentence text={failure} />
        </small>
      )}
    </>
  );
}

function Result({ result }: { result: SweepResult | undefined }) {
  if (!result) return <strong class="bad">{STATUS_LABELS.failed}</strong>;
  const speedup = speedupOf(result);
  return (
    <span title={result.summary}>
      <strong class={toneOf(result)}>
        {speedup === null ? whyNoSpeedup(result) : ratio(speedup)}
      </strong>
      {result.verdict === 'inconclusive' && <small>inconclusive</small>}
      {isUnchecked(result) && <small>{LABELS.check.unchecked}</small>}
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
  // Between two names there is nothing for a line to stand for.
  const isScale = points.every(({ value }) => typeof value === 'number');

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
      {points.map(
        (point, i) =>
          hasFailed(point) && (
            <text key={i} class="failed" x={x(i)} y={y(0) - 4} text-anchor="middle">
              ✕<title>{`Failed at ${name}=${String(point.value)}`}</title>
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
                  {isScale && next != null && (
                    <line x1={x(i)} y1={y(here)} x2={x(i + 1)} y2={y(next)} />
                  )}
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
