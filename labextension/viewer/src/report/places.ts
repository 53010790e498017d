/** The lines of source that a report's sentences name, as in `In [3], line 10`. */
import type { Report } from '../generated/model';

export interface Mention {
  file: string;
  line: number;
  code: string;
  cell_id: string | null;
}

type Lines = Map<string, Map<number, Mention>>;
const indexes = new WeakMap<Report, Lines>();

/** Every line whose text the report holds: only such a line can be found again. */
function linesOf(report: Report): Lines {
  const known = indexes.get(report);
  if (known) return known;
  const files: Lines = new Map();
  const add = (at: Mention) =>
    files.set(at.file, (files.get(at.file) ?? new Map<number, Mention>()).set(at.line, at));
  for (const [file, { excerpts, cell_id }] of Object.entries(report.files)) {
    for (const { first_line, text } of excerpts) {
      text.split('\n').forEach((code, i) => add({ file, line: first_line + i, code, cell_id }));
    }
  }
  const places = report.variants.flatMap(({ graph_breaks, recompiles, fault, by_line }) => [
    ...graph_breaks,
    ...recompiles,
    ...(fault?.origins ?? []),
    ...by_line.map(({ origin }) => origin),
  ]);
  for (const { file, line, code, cell_id } of [...places, ...(report.step?.lines ?? [])]) {
    if (file && line !== null && code) add({ file, line, code, cell_id });
  }
  indexes.set(report, files);
  return files;
}

/** A text in pieces: plain words, and the places that the report knows. */
export function withPlaces(report: Report, text: string): (string | Mention)[] {
  const pieces: (string | Mention)[] = [];
  let done = 0;
  for (const { 0: words, 1: line, index } of text.matchAll(/, line (\d+)/g)) {
    const files = linesOf(report);
    const before = text.slice(done, index);
    const [file = ''] = [...files.keys()]
      .filter((name) => before.endsWith(name) && !/[\w./-]$/.test(before.slice(0, -name.length)))
      .sort((a, b) => b.length - a.length);
    const at = files.get(file)?.get(Number(line));
    if (!at) continue;
    pieces.push(before.slice(0, -file.length), at);
    done = index + words.length;
  }
  return [...pieces, text.slice(done)];
}
