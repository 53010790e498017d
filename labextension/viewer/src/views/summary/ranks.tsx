import type { Report, Variant } from '../../generated/model';
import { largest } from '../../scale';
import { Section } from '../../widgets/parts';
import { PairedTimes } from '../paired';

export function Ranks({ report, variant }: { report: Report; variant: Variant }) {
  const { eager } = report;
  if (variant.ranks.length === 0) return null;
  const baselines = new Map(eager?.ranks.map((each) => [each.rank, each.median_s]));
  const slowest = largest(variant.ranks.map((each) => each.median_s));
  const rows = variant.ranks.map(({ rank, device, median_s }) => ({
    rank,
    device,
    eager_s: baselines.get(rank) ?? null,
    compiled_s: median_s,
  }));
  return (
    <Section title="Ranks" hint="The headline is the slowest rank's, round by round.">
      <PairedTimes
        label="Ranks"
        report={report}
        variant={variant}
        name={{
          title: 'Rank',
          cell: (row) => (
            <>
              {row.rank} <span class="muted">{row.device}</span>{' '}
              {row.compiled_s === slowest && <span class="badge">slowest</span>}
            </>
          ),
        }}
        rows={rows}
      />
    </Section>
  );
}
