import { count, dotted } from '../../format';
import type { Environment, Finding, Note, Report, Variant } from '../../generated/model';
import { counts, staysEager, toneOf } from '../../report/status';
import { Icon } from '../../widgets/icon';
import { Notice, useFirst } from '../../widgets/parts';
import { Sentence } from '../../widgets/sentence';
import { CodeToRun } from '../../widgets/snippet';
import { StepTimeline } from '../timeline/timeline';
import { AccuracyDetails } from './accuracy';
import { KernelEdit } from './edit';
import { Exported } from './export';
import { Facts } from './facts';
import { Located } from './fault';
import { LoopAccount } from './loop';
import { Ranks } from './ranks';
import { SweepChart } from './sweep';
import { TimingChart } from './timing';
import { Training } from './training';
import { Trials } from './trials';

interface Props {
  report: Report;
  variant: Variant | undefined;
  onVariant: (variant: Variant) => void;
  onKernel: (index: number) => void;
}

export function Summary({ report, variant, onVariant, onKernel }: Props) {
  const edit = report.diff?.changes[0];
  const notes = [...report.notes, ...(variant?.notes ?? [])];
  return (
    <div class="page">
      {variant && <Failure variant={variant} />}
      {notes
        .filter((note) => note.level === 'warning')
        .map((note, i) => (
          <Notice key={i} tone="warning">
            <Sentence text={note.text} />
          </Notice>
        ))}
      {variant === report.variants[0] && (
        <Findings findings={report.findings} said={variant?.accuracy?.reason} />
      )}
      {variant?.fault && <Located report={report} fault={variant.fault} />}
      {report.loop && <LoopAccount report={report} loop={report.loop} />}
      {report.sweep && <SweepChart sweep={report.sweep} report={report} />}
      <TimingChart report={report} chosen={variant} onChoose={onVariant} />
      {report.baseline === 'original' && edit && <KernelEdit report={report} change={edit} />}
      {variant && <Facts report={report} variant={variant} />}
      {variant?.snippet && counts(variant) && !staysEager(report) && (
        <div>
          <CodeToRun
            report={report}
            label="the code to paste"
            text={variant.snippet}
            step={variant.step}
          />
          {variant.holds_for && (
            <small class="caption">
              <Sentence text={variant.holds_for} />
            </small>
          )}
        </div>
      )}
      {report.patch && (
        <p>
          <Sentence text={report.patch.summary} />
        </p>
      )}
      {report.export && <Exported report={report} result={report.export} />}
      {report.tuning && <Trials report={report} tuning={report.tuning} />}
      {variant && <StepTimeline report={report} variant={variant} onKernel={onKernel} />}
      {variant && <Training report={report} variant={variant} />}
      {variant && <Ranks report={report} variant={variant} />}
      {variant?.accuracy && (
        <AccuracyDetails key={variant.label} title="Accuracy check" accuracy={variant.accuracy} />
      )}
      {report.as_typed?.accuracy?.passed === false && (
        <AccuracyDetails title="Check of the cell as typed" accuracy={report.as_typed.accuracy} />
      )}
      <footer>
        <Notes notes={notes.filter((note) => note.level === 'info')} />
        {report.step?.description && (
          <p>
            <Sentence text={report.step.description} />
          </p>
        )}
        <p>{describe(report.environment)}</p>
      </footer>
    </div>
  );
}

function Failure({ variant }: { variant: Variant }) {
  const isMismatch = variant.status === 'mismatch';
  const message = variant.error ?? (isMismatch && variant.accuracy?.reason);
  if (!message) return null;
  return (
    <Notice tone={counts(variant) ? 'warning' : toneOf(variant)}>
      <p class="prose">
        <Sentence text={message} />
      </p>
      {variant.error_detail && (
        <details>
          <summary>Full error</summary>
          <pre class="traceback" tabIndex={0}>
            {variant.error_detail}
          </pre>
        </details>
      )}
    </Notice>
  );
}

/** `said` already stands in the notice above, so a finding with that text gives only its advice. */
function Findings({ findings: all, said }: { findings: Finding[]; said: string | undefined }) {
  const findings = all
    .map((finding) => (finding.text === said ? { ...finding, text: '' } : finding))
    .filter(({ text, suggestion }) => text || suggestion);
  if (findings.length === 0) return null;
  return (
    <ul class="findings" aria-label="Findings">
      {findings.map((finding, i) => (
        <li key={i}>
          <Icon name="idea" />
          <p>
            <Sentence text={finding.text} />{' '}
            <span class="muted">
              <Sentence text={finding.suggestion} />
            </span>
          </p>
        </li>
      ))}
    </ul>
  );
}

function Notes({ notes }: { notes: Note[] }) {
  const [shown, more] = useFirst(notes, 10);
  return (
    <>
      {shown.map((note, i) => (
        <p key={i}>
          <Sentence text={note.text} />
        </p>
      ))}
      {more}
    </>
  );
}

function describe({ device_name, device, threads, world_size, torch, triton }: Environment) {
  return dotted(
    `${device_name} (${device})`,
    device === 'cpu' && count(threads, 'thread'),
    world_size > 1 && count(world_size, 'rank'),
    `torch ${torch}`,
    device !== 'cpu' && triton && `Triton ${triton}`,
  );
}
