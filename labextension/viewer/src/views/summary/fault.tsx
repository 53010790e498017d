import { Python } from '../../code/python';
import type { Fault, Report } from '../../generated/model';
import { linesAround } from '../../report/source';
import { Section } from '../../widgets/parts';
import { Sentence } from '../../widgets/sentence';
import { CodeToRun, Snippet } from '../../widgets/snippet';
import { SourceLink } from '../../widgets/source-link';

/** What `--locate` found: the place in its source, the way round, and the reproducer. */
export function Located({ report, fault }: { report: Report; fault: Fault }) {
  return (
    <Section title="The fault">
      <p class="prose">
        <Sentence text={fault.summary} />
      </p>
      {fault.origins.map((origin, i) => (
        <div key={i} class="fault-place" role="group" aria-label="The place of the fault">
          <SourceLink report={report} at={origin} /> <span class="muted">{origin.module}</span>
          {linesAround(report, origin).map(({ line, text }) => (
            <div key={line} class={line === origin.line ? 'source-line lit' : 'source-line'}>
              <span class="line-number">{line}</span>
              <Python text={text} />
            </div>
          ))}
        </div>
      ))}
      {fault.workaround && (
        <CodeToRun report={report} label="the way round" text={fault.workaround} />
      )}
      {fault.reproducer && (
        <details>
          <summary>Reproducer</summary>
          <Snippet label="the reproducer" text={fault.reproducer} />
        </details>
      )}
    </Section>
  );
}
