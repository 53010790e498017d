/** Reading runs from a notebook's outputs, and going to its cells. */
import type { Run, SourceLocation } from '@compile-magic/viewer';
import { EarlierRuns, findLine } from '@compile-magic/viewer/notebook';
import type { Cell, ICellModel, ICodeCellModel } from '@jupyterlab/cells';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';

import { MIME_TYPE, peek } from './viewer';

export interface CellRun extends Run {
  cellId: string | null;
}

/** An output's `data` is a deep copy each time that it is read, so it is read once. */
const outputs = new WeakMap<IOutputModel, Pick<Run, 'key' | 'data'>>();
let outputCount = 0;

function read(output: IOutputModel): Pick<Run, 'key' | 'data'> {
  let entry = outputs.get(output);
  if (!entry) {
    const data = output.type === 'stream' ? undefined : output.data[MIME_TYPE];
    entry = { key: `output-${++outputCount}`, data };
    outputs.set(output, entry);
  }
  return entry;
}

function isCode(cell: ICellModel): cell is ICodeCellModel {
  return cell.type === 'code';
}

function codeCells(notebook: NotebookPanel | null): ICodeCellModel[] {
  return [...(notebook?.model?.cells ?? [])].filter(isCode);
}

const earlierRuns = new EarlierRuns<ICellModel, CellRun>();
const running = new WeakSet<ICellModel>();

function runsOfCell(cell: ICodeCellModel): CellRun[] {
  const current = Array.from({ length: cell.outputs.length }, (_, i) => read(cell.outputs.get(i)))
    .filter(({ data }) => data !== undefined)
    .map((entry) => ({ ...entry, cell: `In [${cell.executionCount ?? ' '}]`, cellId: cell.id }));
  const replacedBy = current[0]?.key;
  return [
    ...earlierRuns.update(cell, current, running.has(cell)).map((run) => ({ ...run, replacedBy })),
    ...current,
  ];
}

export function runsOf(notebook: NotebookPanel | null): CellRun[] {
  return codeCells(notebook).flatMap(runsOfCell);
}

/** A closed panel reads no outputs, so a cell's runs are also noted just before it runs again. */
export function keepEarlierRuns(): void {
  NotebookActions.executionScheduled.connect((_, { cell: { model } }) => {
    if (isCode(model)) runsOfCell(model);
    running.add(model);
  });
  NotebookActions.executed.connect((_, { cell: { model } }) => running.delete(model));
}

const SETTLED_MS = 400;

/** Shift+Enter keeps the next cell in view, which leaves a tall report's verdict above the top. */
export function revealVerdicts(): void {
  NotebookActions.executed.connect((_, { notebook, cell }) => {
    const next = notebook.widgets[notebook.widgets.indexOf(cell) + 1];
    setTimeout(() => {
      const isFollowed = notebook.activeCell === next && !running.has(next.model);
      const view = cell.node.querySelector('.compile-magic-view');
      const top = notebook.node.getBoundingClientRect().top;
      if (isFollowed && view && view.getBoundingClientRect().top < top) view.scrollIntoView();
    }, SETTLED_MS);
  });
}

const CPP_EDIT = /^%%try_kernel .*--replaces[ =]cpp_/;

/** The notebook gives every cell its kernel's language, also one that holds a C++ kernel. */
export function colourEdits({ content }: NotebookPanel): void {
  const CPP = 'text/x-c++src';
  const colour = ({ model }: Cell) => {
    const isCpp = isCode(model) && CPP_EDIT.test(model.sharedModel.getSource());
    if (isCpp || model.mimeType === CPP) model.mimeType = isCpp ? CPP : content.codeMimetype;
  };
  content.modelContentChanged.connect(() => content.widgets.forEach(colour));
}

export function reportIn({ content }: { content: unknown }): unknown {
  return (content as { data?: Record<string, unknown> | null }).data?.[MIME_TYPE];
}

/** Call back with each `%show_kernels` report that this tab's own user has just asked for. */
export function onKernelsShown(notebook: NotebookPanel, callback: (data: unknown) => void): void {
  notebook.sessionContext.iopubMessage.connect((context, message) => {
    const asker: unknown = Reflect.get(message.parent_header, 'session');
    const data = reportIn(message);
    if (asker === context.session?.kernel?.clientId && peek(data, 'kind') === 'kernels') {
      callback(data);
    }
  });
}

/** The cell that a source line is in. Execution counts repeat after a restart; the code must match. */
export function cellOf(notebook: NotebookPanel | null, at: SourceLocation): string | undefined {
  const cells = codeCells(notebook);
  const holders = cells.filter((cell) => findLine(cell.sharedModel.getSource(), at) !== undefined);
  const found =
    cells.find((cell) => cell.id === at.cellId) ??
    holders.find((cell) => `In [${cell.executionCount ?? ''}]` === at.file) ??
    (holders.length === 1 ? holders[0] : undefined);
  return found?.id;
}

/** Put code in new cells, below the one that holds a report, and go to the first. Gives its id. */
export async function insertBelow(
  notebook: NotebookPanel,
  id: string,
  sources: string[],
): Promise<string | undefined> {
  const { widgets, model } = notebook.content;
  const index = widgets.findIndex((each) => each.model.id === id) + 1;
  const cells = sources.map((source) => ({ cell_type: 'code', source }));
  const [first] = model?.sharedModel.insertCells(index, cells) ?? [];
  if (first) await goToCell(notebook, first.id);
  return first?.id;
}

/** Run code in a new cell, below the one that holds a report. */
export async function runBelow(notebook: NotebookPanel, id: string, code: string): Promise<void> {
  const added = await insertBelow(notebook, id, [code]);
  if (added === undefined) return;
  await NotebookActions.run(notebook.content, notebook.sessionContext);
  await goToCell(notebook, added);
}

/** Scroll to a cell and, given a location in it, select that line. False if it has changed. */
export async function goToCell(
  notebook: NotebookPanel,
  id: string,
  at?: SourceLocation,
): Promise<boolean> {
  const { content } = notebook;
  const cell = content.widgets.find((each) => each.model.id === id);
  if (!cell) return false;
  content.deselectAll();
  content.activeCellIndex = content.widgets.indexOf(cell);
  await content.scrollToCell(cell, 'start');
  if (!at) return true;
  cell.inputHidden = false;
  await cell.ready;
  const { editor } = cell;
  const row = findLine(cell.model.sharedModel.getSource(), at);
  if (!editor || row === undefined) return false;
  const end = { line: row, column: editor.getLine(row)?.length ?? 0 };
  content.mode = 'edit';
  editor.setSelection({ start: { line: row, column: 0 }, end });
  editor.revealPosition(end);
  editor.focus();
  return true;
}
