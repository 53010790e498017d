/** CodeMirror, set up to read a kernel or to compare two. */
import { standardKeymap } from '@codemirror/commands';
import {
  codeFolding,
  foldEffect,
  foldGutter,
  foldKeymap,
  foldService,
  syntaxHighlighting,
} from '@codemirror/language';
import { unifiedMergeView } from '@codemirror/merge';
import { highlightSelectionMatches, search, searchKeymap } from '@codemirror/search';
import { Compartment, EditorState, type Extension } from '@codemirror/state';
import {
  Decoration,
  EditorView,
  keymap,
  lineNumbers,
  MatchDecorator,
  ViewPlugin,
  type ViewUpdate,
} from '@codemirror/view';

import { count } from '../format';
import type { CodeDocument } from '../host';
import { highlighter, LANGUAGES } from './languages';

export const wrapping = new Compartment();

const indents = new MatchDecorator({
  regexp: /^ +/g,
  decoration: Decoration.mark({ class: 'indent' }),
});

/** Inductor's C++ computes six or more blocks deep. */
const narrowIndents = ViewPlugin.define(
  (view) => ({
    marks: indents.createDeco(view),
    update(update: ViewUpdate) {
      this.marks = indents.updateDeco(update, this.marks);
    },
  }),
  { decorations: ({ marks }) => marks },
);

function reader(document: CodeDocument): Extension {
  return [
    // Read-only but focusable, so that the keyboard can move, select and find.
    EditorState.readOnly.of(true),
    EditorView.contentAttributes.of({
      'aria-label': document.filename,
      inputmode: 'none',
      tabindex: '0',
    }),
    LANGUAGES[document.language] ?? [],
    syntaxHighlighting(highlighter),
    search({ top: true }),
    highlightSelectionMatches({ highlightWordAroundCursor: true, wholeWords: true }),
    keymap.of([...standardKeymap, ...searchKeymap, ...foldKeymap]),
    wrapping.of([]),
  ];
}

/** A document with its boilerplate folded, so that the computation comes first. */
export function documentState(document: CodeDocument): EditorState {
  const boilerplate = ({ doc }: EditorState) =>
    document.line > 2 && document.line <= doc.lines
      ? { from: 0, to: doc.line(document.line - 1).to }
      : null;

  const state = EditorState.create({
    doc: document.text,
    extensions: [
      reader(document),
      lineNumbers(),
      document.language === 'cpp' ? narrowIndents : [],
      foldGutter(),
      foldService.of((current, lineStart) => (lineStart === 0 ? boilerplate(current) : null)),
      codeFolding({
        preparePlaceholder: (_, { from }) =>
          from === 0 ? `${count(document.line - 1, 'line')} of boilerplate` : '…',
        placeholderDOM(view, onclick, label: string) {
          const element = view.dom.ownerDocument.createElement('span');
          return Object.assign(element, { className: 'folded', textContent: label, onclick });
        },
      }),
    ],
  });
  const range = boilerplate(state);
  if (!range) return state;
  return state.update({ effects: foldEffect.of(range), selection: { anchor: range.to + 1 } }).state;
}

/** What changed in the computation; or, if nothing did, in the boilerplate. */
export function comparisonState(before: CodeDocument, after: CodeDocument): EditorState {
  const body = ({ text, line }: CodeDocument) =>
    text
      .split('\n')
      .slice(line - 1)
      .join('\n');
  const bodiesOnly = body(before) !== body(after);
  const skipped = bodiesOnly ? after.line - 1 : 0;
  return EditorState.create({
    doc: bodiesOnly ? body(after) : after.text,
    extensions: [
      reader(after),
      lineNumbers({ formatNumber: (line) => String(line + skipped) }),
      unifiedMergeView({
        original: bodiesOnly ? body(before) : before.text,
        mergeControls: false,
        collapseUnchanged: { margin: 3, minSize: 6 },
        diffConfig: { scanLimit: 5000, timeout: 300 },
      }),
    ],
  });
}
