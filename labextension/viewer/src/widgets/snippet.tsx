import type { ComponentChildren } from 'preact';

import { Python } from '../code/python';
import { useHost } from '../context';
import { LABELS } from '../generated/labels';
import type { Report } from '../generated/model';
import { CopyButton, IconButton } from './buttons';

interface Props {
  label: string;
  text: string;
  children?: ComponentChildren;
}

/** Python to copy. Its label reads after "Copy", as in "the code to paste". */
export function Snippet({ label, text, children }: Props) {
  return (
    <div class="snippet" role="group" aria-label={label}>
      <pre>
        <Python text={text} />
      </pre>
      {children}
      <CopyButton label={`Copy ${label}`} text={text} />
    </div>
  );
}

/** Code to run once, and the step's lines if they must then change. A notebook gets a cell each. */
export function CodeToRun({
  report,
  label,
  text,
  step,
}: Props & { report: Report; step?: string | null }) {
  const { insertCells } = useHost();
  const cells = step ? [text, step] : [text];
  const button = insertCells && (
    <IconButton
      icon="plus"
      label="New cell"
      labelled
      once
      onClick={() => insertCells(report, cells)}
    />
  );
  return (
    <>
      <Snippet label={label} text={text}>
        {button}
      </Snippet>
      {step && (
        <div>
          <small class="caption">{LABELS.code.new_step}:</small>
          <Snippet label="the step" text={step} />
        </div>
      )}
    </>
  );
}
