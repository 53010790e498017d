import { Python } from '../code/python';
import { count, dotted, orDash, percent, seconds } from '../format';
import { LABELS } from '../generated/labels';
import type { ModuleTime, Report, Timing, Variant } from '../generated/model';
import type { Focus } from '../report/kernels';
import { baselineName, counts, whyNoSpeedup, toneOf } from '../report/status';
import { extent, largest } from '../scale';
import { Bar, Notice, Section } from '../widgets/parts';
import { SourceLink } from '../widgets/source-link';
import { Table } from '../widgets/table';
import { PairedTimes } from './paired';
import { StepTimeline } from './timeline/timeline';

const ESTIMATE = "A fused kernel's time is shared out among its parts: an estimate.";

interface Props {
  report: Report;
  variant: Variant;
  onFocus: (focus: Focus) => void;
  onKernel: (index: number) => void;
}

export function hasProfile({ split, by_line, by_module, kernels, timeline }: Variant): boolean {
  return (
    timeline !== null ||
    split?.kernel_s != null ||
    by_line.length + by_module.length > 0 ||
    kernels.some((kernel) => kernel.time_s !== null)
  );
}

/** Where a step's time goes, eager beside compiled. */
export function Time({ report, variant, onFocus, onKernel }: Props) {
  const slowest = (row: { eager_s: number; compiled_s: number }) =>
    Math.max(row.eager_s, row.compiled_s);
  return (
    <div class="page">
      {!counts(variant) && (
        <Notice tone={toneOf(variant)}>
          These times are no speed-up: {whyNoSpeedup(variant)}.
        </Notice>
      )}
      <StepTimeline report={report} variant={variant} onKernel={onKernel} />
      {variant.split?.kernel_s != null && <Split report={report} variant={variant} />}
      {variant.by_line.length > 0 && (
        <Section title="By line" hint={ESTIMATE}>
          <PairedTimes
            label="Time by line"
            report={report}
            variant={variant}
            rows={[
              ...variant.by_line.toSorted((a, b) => slowest(b) - slowest(a)),
              ...otherLines(report, variant),
            ]}
            name={{
              title: 'Line',
              cell: ({ origin }) =>
                !origin ? (
                  <span class="muted">{LABELS.rest.lines}</span>
                ) : (
                  <>
                    <button
                      type="button"
                      class="row-link spans"
                      title={`Show the kernels of: ${origin.code}`}
                      onClick={() => onFocus({ file: origin.file, line: origin.line })}
                    >
                      <Python text={origin.code.trim()} />
                    </button>
                    <small>
                      <SourceLink report={report} at={origin} />
                    </small>
                  </>
                ),
            }}
          />
        </Section>
      )}
      {variant.by_module.length > 0 && (
        <Section title="By module" hint="Each with its children, shared out in the same way.">
          <PairedTimes
            label="Time by module"
            report={report}
            variant={variant}
            rows={asTree(variant.by_module)}
            name={{
              title: 'Module',
              cell: ({ module, name, depth }) => (
                <button
                  type="button"
                  class="row-link"
                  style={{ paddingLeft: `${Math.min(depth, 8) * 12}px` }}
                  title={`Show the kernels of ${module}`}
                  aria-label={module}
                  onClick={() => onFocus({ module })}
                >
                  <code>{name}</code>
                </button>
              ),
            }}
          />
        </Section>
      )}
      <Categories variant={variant} />
    </div>
  );
}

/** What is left of each side's time in kernels, so that the rows add up to it. */
function otherLines({ eager }: Report, { split, by_line }: Variant) {
  const [before, after] = [eager?.split?.kernel_s, split?.kernel_s];
  if (!before || !after) return [];
  const left = (whole: number, side: 'eager_s' | 'compiled_s') =>
    Math.max(
      0,
      by_line.reduce((rest, line) => rest - line[side], whole),
    );
  const row = {
    origin: null,
    eager_s: left(before, 'eager_s'),
    compiled_s: left(after, 'compiled_s'),
  };
  return row.eager_s > before / 200 || row.compiled_s > after / 200 ? [row] : [];
}

function Split({ report, variant }: { report: Report; variant: Variant }) {
  const { eager } = report;
  const total = ({ split }: Timing) => (split?.kernel_s ?? 0) + (split?.other_s ?? 0);
  const full = largest([eager && total(eager), total(variant)]);
  const rows = [
    [baselineName(report), 'eager', eager?.split],
    [variant.label, counts(variant) ? 'compiled' : 'void', variant.split],
  ] as const;
  return (
    <Section title="One step" hint="Kernels are solid. The rest is launches, Python and guards.">
      {rows.map(
        ([label, kind, split]) =>
          split?.kernel_s != null && (
            <div key={kind} class="split">
              <strong>{label}</strong>
              <span class="muted">
                {dotted(
                  `kernels ${seconds(split.kernel_s)}`,
                  `the rest ${orDash(split.other_s, seconds)}`,
                  split.guards_s !== null && `of which guards ${seconds(split.guards_s)}`,
                  split.launches !== null && count(split.launches, 'launch', 'launches'),
                )}
              </span>
              <span class="track" aria-hidden="true">
                <span class={`bar ${kind}`} style={{ width: extent(split.kernel_s, full) }} />
                <span
                  class={`bar ${kind} rest`}
                  style={{ width: extent(split.other_s ?? 0, full) }}
                />
              </span>
            </div>
          ),
      )}
    </Section>
  );
}

function Categories({ variant }: { variant: Variant }) {
  const totals = new Map<string, { category: string; kernels: number; time_s: number }>();
  for (const { category, time_s } of variant.kernels) {
    if (time_s === null) continue;
    const row = totals.get(category) ?? { category, kernels: 0, time_s: 0 };
    totals.set(category, { category, kernels: row.kernels + 1, time_s: row.time_s + time_s });
  }
  const rows = [...totals.values()].sort((a, b) => b.time_s - a.time_s);
  const full = rows.reduce((sum, row) => sum + row.time_s, 0);
  if (full <= 0) return null;
  return (
    <Section title="By kind of kernel" hint="Shares of the compiled kernels' time.">
      <Table
        label="Time by kind of kernel"
        rows={rows}
        columns={[
          { title: 'Kind', cell: (row) => row.category },
          {
            title: 'Chart',
            kind: 'bars',
            cell: (row) => <Bar value={row.time_s} full={full} kind="compiled" />,
          },
          { title: 'Kernels', kind: 'figure extra', cell: (row) => row.kernels },
          { title: 'Time', kind: 'figure', cell: (row) => seconds(row.time_s) },
          { title: 'Share', kind: 'figure', cell: (row) => percent(row.time_s / full) },
        ]}
      />
    </Section>
  );
}

/** Each module under its nearest listed ancestor, and named from there; siblings keep their order. */
function asTree(modules: ModuleTime[]): (ModuleTime & { name: string; depth: number })[] {
  const byName = new Map(modules.map((row) => [row.module, row]));
  const children = new Map<string | null, ModuleTime[]>();
  for (const row of byName.values()) {
    const parts = row.module.split('.');
    do parts.pop();
    while (parts.length > 0 && !byName.has(parts.join('.')));
    const parent = parts.length > 0 ? parts.join('.') : null;
    const siblings = children.get(parent) ?? [];
    siblings.push(row);
    children.set(parent, siblings);
  }
  const under = (parent: string | null, depth: number): ReturnType<typeof asTree> =>
    (children.get(parent) ?? []).flatMap((row) => [
      { ...row, depth, name: row.module.slice(parent === null ? 0 : parent.length + 1) },
      ...under(row.module, depth + 1),
    ]);
  return under(null, 0);
}
