/** The reports in a notebook's outputs. No kernel is needed, so a reopened notebook has them too. */
import type { MIME_TYPE } from '@compile-magic/viewer';
import { EarlierRuns } from '@compile-magic/viewer/notebook';
import type { NotebookCell, NotebookCellOutputItem, NotebookDocument } from 'vscode';

// The type keeps this equal to the viewer's, whose code needs a page and cannot load here.
const REPORT: typeof MIME_TYPE = 'application/vnd.compile-magic.report+json';

export interface Run {
  /** Stable while the output lives. */
  key: string;
  cell: NotebookCell;
  item: NotebookCellOutputItem;
  /** For a run that a rerun has replaced: the key of the run that its cell holds now. */
  replacedBy?: string;
}

const keys = new WeakMap<NotebookCellOutputItem, string>();
let count = 0;

export function runsOfCell(cell: NotebookCell): Run[] {
  return cell.outputs
    .flatMap((output) => output.items.filter((item) => item.mime === REPORT))
    .map((item) => {
      const key = keys.get(item) ?? `run-${count++}`;
      keys.set(item, key);
      return { key, cell, item };
    });
}

/** Clearing a cell's outputs takes its whole summary away; starting it again, only the result. */
function isRunning({ executionSummary: summary }: NotebookCell): boolean {
  return summary?.executionOrder !== undefined && summary.success === undefined;
}

const earlierRuns = new EarlierRuns<NotebookCell, Run>();

/** Each cell's earlier runs, then its present ones. A run is kept once it has been listed here. */
export function runsOf(notebook: NotebookDocument | undefined): Run[] {
  return (notebook?.getCells() ?? []).flatMap((cell) => {
    const current = runsOfCell(cell);
    const replacedBy = current[0]?.key;
    return [
      ...earlierRuns.update(cell, current, isRunning(cell)).map((run) => ({ ...run, replacedBy })),
      ...current,
    ];
  });
}

export function jsonOf(run: Run): string {
  return new TextDecoder().decode(run.item.data);
}

/** The fields that tell a report from others; none if it is damaged. */
export function identityOf(run: Run): { id?: unknown; kind?: unknown; number?: unknown } {
  try {
    const { id, kind, number } = JSON.parse(jsonOf(run)) as Record<string, unknown>;
    return { id, kind, number };
  } catch {
    return {};
  }
}

export function cellLabel(cell: NotebookCell): string {
  const order = cell.executionSummary?.executionOrder;
  return order === undefined ? `Cell ${cell.index + 1}` : `In [${order}]`;
}
