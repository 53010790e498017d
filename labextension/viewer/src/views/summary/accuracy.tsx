import { count, dotted, orDash, scientific } from '../../format';
import type { Accuracy, OutputCheck } from '../../generated/model';
import { checkLabel } from '../../report/status';
import { Sentence } from '../../widgets/sentence';
import { Table, type Column } from '../../widgets/table';

const COLUMNS: Column<OutputCheck>[] = [
  {
    title: 'Tensor',
    cell: ({ name, dtype, shape, reason }) => (
      <>
        <code>{name}</code>{' '}
        <span class="muted">{dotted(shape && `${dtype ?? ''}[${shape.join(', ')}]`, reason)}</span>
      </>
    ),
  },
  { title: 'Max error', kind: 'figure', cell: (row) => orDash(row.max_abs_error, scientific) },
  {
    title: 'Relative',
    kind: 'figure extra',
    cell: (row) => orDash(row.relative_error, scientific),
  },
  {
    title: 'Result',
    kind: 'figure',
    cell: ({ passed }) => (
      <span class={passed === null ? undefined : passed ? 'good' : 'bad'}>
        {checkLabel(passed)}
      </span>
    ),
  },
];

export function AccuracyDetails({ accuracy }: { accuracy: Accuracy }) {
  const rank = ({ passed }: OutputCheck) => (passed === null ? 1 : passed ? 2 : 0);
  const outputs = accuracy.outputs.toSorted((a, b) => rank(a) - rank(b));
  return (
    <details open={accuracy.passed !== true}>
      <summary>
        Accuracy check{' '}
        {outputs.length > 0 && <span class="muted">{count(outputs.length, 'tensor')}</span>}
      </summary>
      <p class="muted">
        <Sentence text={accuracy.reason} />
      </p>
      {outputs.length > 0 && <Table label="Accuracy" columns={COLUMNS} rows={outputs} />}
    </details>
  );
}
