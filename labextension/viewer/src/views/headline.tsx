import type { ComponentChildren } from 'preact';

import { dotted } from '../format';
import type { Report, Variant } from '../generated/model';
import { madeAt, subjectOf } from '../report/runs';
import { counts, headlineOf, whyNoSpeedup } from '../report/status';
import { Select } from '../widgets/choices';
import { Mark } from '../widgets/parts';
import { Sentence } from '../widgets/sentence';

interface Props {
  report: Report;
  variant: Variant | undefined;
  onVariant: (variant: Variant) => void;
  /** Its buttons. */
  children: ComponentChildren;
}

/** The answer, its figures, and the choice of configuration. */
export function Headline({ report, variant, onVariant, children }: Props) {
  const { answer, details, tone } = headlineOf(report, variant);
  const [verdict = '', interval] = answer.split(/(\([\d.]+–[\d.]+\))$/);
  return (
    <header class="headline">
      {tone !== 'neutral' && <Mark tone={tone} />}
      <h2 class={tone}>
        <Sentence text={verdict} />
        {interval && <span class="interval">{interval}</span>}
      </h2>
      <div class="actions">{children}</div>
      {details.length > 0 && (
        <p class="details">
          {details.map((part, i) => (
            <span key={i}>
              <Sentence text={i < details.length - 1 ? `${part} · ` : part} />
            </span>
          ))}
        </p>
      )}
      {variant && report.variants.length > 1 && (
        <Select
          label="Configuration"
          choices={report.variants.map((each) => ({
            value: each,
            label: counts(each) ? each.label : `${each.label} (${whyNoSpeedup(each)})`,
          }))}
          value={variant}
          onChange={onVariant}
        />
      )}
    </header>
  );
}

/** What was measured, and where: a page has no cell above it to say so. */
export function PageTitle({ report }: { report: Report }) {
  const [subject, compiled] = [subjectOf(report), report.step?.compiled.join(', ')];
  return (
    <div class="page-title">
      <h1>{subject || 'compile-magic report'}</h1>
      <p class="muted">
        {dotted(
          compiled !== subject && compiled,
          report.step?.kind,
          report.environment.device_name,
          madeAt(report, { dateStyle: 'medium', timeStyle: 'short' }),
        )}
      </p>
    </div>
  );
}
