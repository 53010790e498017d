import { dotted, ratio, seconds, size } from '../../format';
import type { Export, Report } from '../../generated/model';
import { accuracyLabel } from '../../report/status';
import { Notice, Section } from '../../widgets/parts';
import { Sentence } from '../../widgets/sentence';
import { CodeToRun } from '../../widgets/snippet';
import { SourceLink } from '../../widgets/source-link';
import { Python } from '../../code/python';
import { AccuracyDetails } from './accuracy';

const TITLES: Record<Export['kind'], string> = {
  onnx: 'ONNX file',
  module: 'Exported module',
  package: 'Exported package',
  caches: 'Exported caches',
};

/** What `--export` wrote, and how a fresh process found it. */
export function Exported({ report, result }: { report: Report; result: Export }) {
  const { written, error, origin, accuracy, snippet } = result;
  const isWrong = accuracy?.passed === false;
  const summary = written && (result.summary || figures(result));
  return (
    <Section
      title={TITLES[result.kind]}
      hint={dotted(`\`${result.path}\``, !written && 'not written')}
    >
      <div class="stack" role="group" aria-label="The export">
        {summary && (
          <p>
            <Sentence text={summary} />
          </p>
        )}
        {error && (
          <Notice tone={written && !isWrong ? 'warning' : 'bad'}>
            <p class="prose">
              <Sentence text={error} />
            </p>
          </Notice>
        )}
        {origin && (
          <p class="quoted">
            <SourceLink report={report} at={origin} />
            <Python text={origin.code.trim()} />
          </p>
        )}
        {written && !isWrong && snippet && (
          <CodeToRun
            report={report}
            label="the code that loads it"
            text={snippet}
            step={result.step}
          />
        )}
        {accuracy && <AccuracyDetails title="Check of the export" accuracy={accuracy} />}
      </div>
    </Section>
  );
}

function figures({ size_bytes, first_answer_s, median_s, speedup, accuracy }: Export): string {
  return dotted(
    size_bytes !== null && size(size_bytes),
    first_answer_s !== null && `first answer in ${seconds(first_answer_s)}`,
    median_s !== null && `${seconds(median_s)} a step`,
    speedup !== null && accuracy?.passed !== false && `${ratio(speedup)} eager's speed`,
    accuracy && accuracyLabel(accuracy),
  );
}
