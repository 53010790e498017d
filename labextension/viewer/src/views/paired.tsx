import { capitalized, orDash, ratio, seconds } from '../format';
import type { Report, Variant } from '../generated/model';
import { counts, sidesOf } from '../report/status';
import { largest } from '../scale';
import { Bar } from '../widgets/parts';
import { Table, type Column } from '../widgets/table';

export interface Pair {
  eager_s: number | null;
  compiled_s: number | null;
}

interface Props<T> {
  label: string;
  report: Report;
  variant: Variant;
  name: Column<T>;
  rows: readonly T[];
}

/** A table of times, eager beside compiled. */
export function PairedTimes<T extends Pair>(props: Props<T>) {
  const { label, report, variant, name, rows } = props;
  const { before, after } = sidesOf(report, variant);
  const full = largest(rows.map((row) => largest([row.eager_s, row.compiled_s])));
  const columns: Column<T>[] = [
    name,
    {
      title: 'Chart',
      kind: 'bars',
      cell: (row) => (
        <>
          <Bar value={row.eager_s ?? 0} full={full} kind="eager" />
          <Bar
            value={row.compiled_s ?? 0}
            full={full}
            kind={counts(variant) ? 'compiled' : 'void'}
          />
        </>
      ),
    },
    {
      title: capitalized(before),
      kind: 'figure',
      cell: (row) => orDash(row.eager_s || null, seconds),
    },
    {
      title: capitalized(after),
      kind: 'figure',
      cell: (row) => orDash(row.compiled_s || null, seconds),
    },
  ];
  if (counts(variant)) columns.push({ title: 'Gain', kind: 'figure extra', cell: gain });
  return <Table label={label} columns={columns} rows={rows} />;
}

/** A shorter time is what rounding leaves of a difference. */
const LEAST_SHOWN_S = 5e-10;

function gain({ eager_s, compiled_s }: Pair) {
  if (!eager_s || !compiled_s || Math.min(eager_s, compiled_s) < LEAST_SHOWN_S) return '–';
  const value = eager_s / compiled_s;
  // These times come from one profile and have no interval: a few percent mean nothing.
  const tone = value > 1.1 ? 'good' : value < 1 / 1.1 ? 'warning' : 'neutral';
  return <span class={tone}>{ratio(value)}</span>;
}
