import { dotted, errorShare, orDash, ratio, seconds, size } from '../../format';
import { LABELS } from '../../generated/labels';
import type { Report, Trial, Tuning } from '../../generated/model';
import { outcomeLabel, type Tone } from '../../report/status';
import { largest } from '../../scale';
import { Bar, Section } from '../../widgets/parts';
import { Sentence } from '../../widgets/sentence';
import { Table, type Column } from '../../widgets/table';

const TONES: Record<Trial['outcome'], Tone | 'muted'> = {
  winner: 'good',
  slower: 'neutral',
  rejected: 'bad',
  skipped: 'muted',
};

/** A rejected trial's speed is no gain. */
function speedOf({ outcome, speedup }: Trial): number | null {
  return outcome === 'rejected' ? null : speedup;
}

function costs({ error, peak_memory_bytes, compile_s }: Trial): string {
  return dotted(
    !!error && `error ${errorShare(error)}`,
    peak_memory_bytes !== null && `peak ${size(peak_memory_bytes)}`,
    compile_s !== null && `compiled in ${seconds(compile_s)}`,
  );
}

const COLUMNS: Column<Trial>[] = [
  {
    title: 'Configuration',
    cell: (trial) => (
      <>
        {trial.label}
        {[trial.reason, costs(trial)].map(
          (text, i) =>
            text && (
              <small key={i}>
                <Sentence text={text} />
              </small>
            ),
        )}
      </>
    ),
  },
  {
    title: 'Outcome',
    kind: 'figure',
    cell: (trial) => <span class={TONES[trial.outcome]}>{outcomeLabel(trial)}</span>,
  },
  { title: 'Speed-up', kind: 'figure', cell: (trial) => orDash(speedOf(trial), ratio) },
  { title: 'Spent', kind: 'figure extra', cell: ({ spent_s }) => orDash(spent_s, seconds) },
];

/** The moves that led to the winner, then all that was tried. */
export function Trials({ report, tuning }: { report: Report; tuning: Tuning }) {
  const spent = `${seconds(tuning.spent_s)} of a budget of ${seconds(tuning.budget_s)}`;
  const rungs = tuning.trials.filter(
    ({ is_rung, outcome, move }) => is_rung || (outcome === 'winner' && move !== null),
  );
  const trials = <Table label="Trials" columns={COLUMNS} rows={tuning.trials} />;
  return (
    <Section title="Tuning" hint={dotted(spent, tuning.interrupted && 'interrupted')}>
      <div class="stack">
        {!report.summary.includes(tuning.summary) && (
          <p>
            <Sentence text={tuning.summary} />
          </p>
        )}
        {tuning.winner !== null && rungs.length > 0 ? (
          <>
            <Ladder baseline={LABELS.baseline[report.baseline]} rungs={rungs} />
            <details>
              <summary>
                All trials <span class="muted">{tuning.trials.length}, in the order tried</span>
              </summary>
              {trials}
            </details>
          </>
        ) : (
          trials
        )}
      </div>
    </Section>
  );
}

function Ladder({ baseline, rungs }: { baseline: string; rungs: Trial[] }) {
  const full = largest([1, ...rungs.map(speedOf)]);
  const speed = (rung: Trial | null) => (rung ? speedOf(rung) : 1);
  return (
    <Table
      label="The way to the winner"
      rows={[null, ...rungs]}
      columns={[
        {
          title: 'Move',
          cell: (rung) =>
            rung ? (
              <span title={rung.label}>
                + <Sentence text={rung.move ?? rung.label} />
                <small>{costs(rung)}</small>
              </span>
            ) : (
              baseline
            ),
        },
        {
          title: 'Chart',
          kind: 'bars',
          cell: (rung) => (
            <Bar value={speed(rung) ?? 0} full={full} kind={rung ? 'compiled' : 'eager'} />
          ),
        },
        { title: 'Gain', kind: 'figure', cell: (rung) => rung && orDash(rung.gain, ratio) },
        {
          title: 'In all',
          kind: 'figure',
          cell: (rung) =>
            rung?.outcome === 'winner' ? (
              <strong>{orDash(speed(rung), ratio)}</strong>
            ) : (
              orDash(speed(rung), ratio)
            ),
        },
      ]}
    />
  );
}
