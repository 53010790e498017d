import { count, dotted, orDash, scientific } from '../../format';
import type { Accuracy, OutputCheck } from '../../generated/model';
import { accuracyLabel } from '../../report/status';
import { Sentence } from '../../widgets/sentence';
import { Table, type Column } from '../../widgets/table';

const columnsOf = ({ traded_error }: Accuracy): Column<OutputCheck>[] => [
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
        {accuracyLabel({ passed, traded_error })}
      </span>
    ),
  },
];

export function AccuracyDetails({ title, accuracy }: { title: string; accuracy: Accuracy }) {
  const rank = ({ passed }: OutputCheck) => (passed === null ? 1 : passed ? 2 : 0);
  const outputs = accuracy.outputs.toSorted((a, b) => rank(a) - rank(b));
  return (
    <details open={accuracy.passed !== true}>
      <summary>
        {title} {outputs.length > 0 && <span class="muted">{count(outputs.length, 'tensor')}</span>}
      </summary>
      <p class="muted">
        <Sentence text={accuracy.reason} />
      </p>
      {outputs.length > 0 && (
        <Table label="Accuracy" columns={columnsOf(accuracy)} rows={outputs} />
      )}
    </details>
  );
}
