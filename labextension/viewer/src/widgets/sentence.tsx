import { useContext } from 'preact/hooks';

import { ReportContext } from '../context';
import { withPlaces } from '../report/places';
import { SourceLink } from './source-link';

/** A sentence from the report. Backticks set code and a place is a link; nothing else is markup. */
export function Sentence({ text }: { text: string }) {
  const parts = text.split(/`([^`\n]+)`/);
  return (
    <>
      {parts.map((part, i) =>
        i % 2 ? (
          <code key={i} class="quote">
            {part}
          </code>
        ) : (
          <Words key={i} text={part} />
        ),
      )}
    </>
  );
}

function Words({ text }: { text: string }) {
  const report = useContext(ReportContext);
  if (!report) return <>{text}</>;
  return (
    <>
      {withPlaces(report, text).map((piece, i) =>
        typeof piece === 'string' ? piece : <SourceLink key={i} report={report} at={piece} />,
      )}
    </>
  );
}
