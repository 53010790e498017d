import { Python } from '../code/python';
import { CopyButton } from './buttons';

/** Python to copy. Its label reads after "Copy", as in "the code to paste". */
export function Snippet({ label, text }: { label: string; text: string }) {
  return (
    <div class="snippet" role="group" aria-label={label}>
      <pre>
        <Python text={text} />
      </pre>
      <CopyButton label={`Copy ${label}`} text={text} />
    </div>
  );
}
