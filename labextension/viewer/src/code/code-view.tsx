import { openSearchPanel } from '@codemirror/search';
import { EditorView } from '@codemirror/view';
import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';

import { useHost } from '../context';
import type { CodeDocument } from '../host';
import { CopyButton, DownloadButton, IconButton } from '../widgets/buttons';
import { comparisonState, documentState, wrapping } from './state';

interface Props {
  /** Memoize it: a new object starts the view afresh. */
  document: CodeDocument | null;
  /** Show what changed since this. */
  before?: CodeDocument | null;
  /** Names the two sides. */
  comparison?: string;
  onEdit?: (() => void) | undefined;
  /** What stands at the left of the toolbar. */
  children?: ComponentChildren;
}

/** Code with colour, line numbers, find, copy and download. */
export function CodeView({ document, before, comparison = '', onEdit, children }: Props) {
  const { openKernel, diffKernels } = useHost();
  const parent = useRef<HTMLDivElement>(null);
  const editor = useRef<EditorView | null>(null);
  const [wraps, setWraps] = useState(false);

  useLayoutEffect(() => {
    if (!document || !parent.current) return;
    const state = before ? comparisonState(before, document) : documentState(document);
    if (editor.current) {
      editor.current.scrollDOM.scrollTo(0, 0);
      editor.current.setState(state);
    } else {
      editor.current = new EditorView({ state, parent: parent.current });
    }
  }, [document, before]);

  useLayoutEffect(() => {
    const view = editor.current;
    // Reconfiguring draws the code a second time, so it is done only to change something.
    if (view && wraps !== (wrapping.get(view.state) === EditorView.lineWrapping)) {
      view.dispatch({ effects: wrapping.reconfigure(wraps ? EditorView.lineWrapping : []) });
    }
  }, [wraps, document, before]);

  useLayoutEffect(() => () => editor.current?.destroy(), []);

  return (
    <div class="code-view">
      <div class="toolbar">
        <div class="grow">{children}</div>
        {document && (
          <div class="actions">
            {onEdit && (
              <IconButton icon="edit" label="Edit in a cell" labelled once onClick={onEdit} />
            )}
            <IconButton
              icon="find"
              label="Find in the code"
              onClick={() => editor.current && openSearchPanel(editor.current)}
            />
            <IconButton
              icon="wrap"
              label="Wrap long lines"
              pressed={wraps}
              onClick={() => setWraps(!wraps)}
            />
            <CopyButton label="Copy the code" text={document.text} />
            <DownloadButton label="Download the code" document={() => document} />
            {before && diffKernels ? (
              <IconButton
                icon="open"
                label="Open in the diff editor"
                onClick={() => diffKernels(before, document, comparison)}
              />
            ) : (
              openKernel && (
                <IconButton
                  icon="open"
                  label="Open in a tab"
                  onClick={() => openKernel(document)}
                />
              )
            )}
          </div>
        )}
      </div>
      <div class="editor" ref={parent} hidden={!document} />
      {!document && <p class="empty">The report does not hold this code.</p>}
    </div>
  );
}
