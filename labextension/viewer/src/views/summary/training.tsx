import { LABELS } from '../../generated/labels';
import type { Report, Variant } from '../../generated/model';
import { Section } from '../../widgets/parts';
import { PairedTimes } from '../paired';

const PARTS = [
  [LABELS.figure.forward, 'forward_s'],
  [LABELS.figure.backward, 'backward_s'],
  [LABELS.figure.optimizer, 'optimizer_s'],
] as const;

export function Training({ report, variant }: { report: Report; variant: Variant }) {
  const { eager } = report;
  const rows = PARTS.map(([part, field]) => ({
    part,
    eager_s: eager?.training?.[field] ?? null,
    compiled_s: variant.training?.[field] ?? null,
  })).filter((row) => row.eager_s !== null || row.compiled_s !== null);
  if (rows.length === 0) return null;
  return (
    <Section title="Training step" hint="Measured apart from the headline.">
      <PairedTimes
        label="Training step"
        report={report}
        variant={variant}
        name={{ title: 'Part', cell: (row) => row.part }}
        rows={rows}
      />
    </Section>
  );
}
