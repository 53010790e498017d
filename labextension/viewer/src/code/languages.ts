import { cppLanguage } from '@codemirror/lang-cpp';
import { pythonLanguage } from '@codemirror/lang-python';
import { StreamLanguage, type Language } from '@codemirror/language';
import { simpleMode } from '@codemirror/legacy-modes/mode/simple-mode';
import { tagHighlighter, tags } from '@lezer/highlight';

import type { CodeDocument } from '../host';

/** MLIR, LLVM IR, PTX, SASS and x86 share enough for one set of rules: an opcode, then operands. */
function lowLevel(comment: RegExp): Language {
  return StreamLanguage.define(
    simpleMode({
      start: [
        { regex: comment, token: 'comment' },
        { regex: /\/\*.*?\*\//, token: 'comment' },
        { regex: /"(?:[^"\\]|\\.)*"/, token: 'string' },
        { regex: /[\w.$]+:(?=\s|$)/, token: 'variableName.function' },
        { regex: /%[\w.]+|U?[RP](?:\d+|Z|T)\b/, token: 'variableName' },
        { regex: /[@#!][\w.$]+/, token: 'variableName.function' },
        { regex: /\$?-?(?:0[xf][\da-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)/, token: 'number' },
        { regex: /\.\w+|x?(?:[iufb]|bf)\d+\b|(?:tensor|ptr|float|half|void)\b/, token: 'typeName' },
        { regex: /[A-Za-z_][\w.]*/, token: 'keyword' },
      ],
    }),
  );
}

export const LANGUAGES: Partial<Record<CodeDocument['language'], Language>> = {
  python: pythonLanguage,
  cpp: cppLanguage,
  metal: cppLanguage,
  mlir: lowLevel(/\/\/.*/),
  llvm: lowLevel(/;.*/),
  ptx: lowLevel(/\/\/.*/),
  asm: lowLevel(/(?:\/\/|#\s).*/),
};

/** The classes that `styles/code.css` colours. */
export const highlighter = tagHighlighter([
  { tag: [tags.keyword, tags.processingInstruction, tags.meta], class: 'token-keyword' },
  { tag: [tags.string, tags.character], class: 'token-string' },
  { tag: [tags.number, tags.bool, tags.null], class: 'token-number' },
  { tag: tags.comment, class: 'token-comment' },
  {
    tag: [tags.function(tags.variableName), tags.function(tags.propertyName)],
    class: 'token-function',
  },
  { tag: [tags.typeName, tags.className, tags.namespace], class: 'token-type' },
]);
