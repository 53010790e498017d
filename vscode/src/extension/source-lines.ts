/** Finding the line that a report points to, in a cell or a file that may have changed since. */
import { homedir } from 'node:os';
import { isAbsolute, join } from 'node:path';

import { findLine } from '@compile-magic/viewer/notebook';
import * as vscode from 'vscode';

import type { Location } from '../messages';

export interface Target {
  document: vscode.TextDocument;
  /** Undefined if the line has changed since the run. */
  selection: vscode.Range | undefined;
}

function target(document: vscode.TextDocument, location: Location): Target {
  const row = findLine(document.getText(), location);
  if (row === undefined) return { document, selection: undefined };
  const line = document.lineAt(row);
  const start = line.range.start.with({ character: line.firstNonWhitespaceCharacterIndex });
  return { document, selection: line.range.with({ start }) };
}

/**
 * JupyterLab names a cell by its id, which lasts. VS Code names it by its URI, which another cell
 * may have after reopening, and counts repeat after a restart: those hold only with the code.
 */
export function findInCells(
  notebook: vscode.NotebookDocument,
  location: Location,
): (Target & { cell: vscode.NotebookCell }) | undefined {
  const cells = notebook.getCells().filter((cell) => cell.kind === vscode.NotebookCellKind.Code);
  const holders = cells.filter((cell) => target(cell.document, location).selection);
  const counted = (cell: vscode.NotebookCell) =>
    cell.executionSummary?.executionOrder === location.executionCount;
  const cell =
    cells.find(({ metadata }) => location.cellId !== null && metadata.id === location.cellId) ??
    holders.find(({ document }) => document.uri.toString() === location.cellId) ??
    holders.find(counted) ??
    (holders.length === 1 ? holders[0] : undefined);
  return cell && { cell, ...target(cell.document, location) };
}

/** Only a Python file on this machine: a network path would make Windows sign in to its host. */
export async function findInFile(path: string, location: Location): Promise<Target | undefined> {
  const file = /^~[\\/]/.test(path) ? join(homedir(), path.slice(2)) : path;
  if (!isAbsolute(file) || /^[\\/]{2}/.test(file) || !file.endsWith('.py')) return undefined;
  const uri = vscode.Uri.file(file);
  try {
    const { type } = await vscode.workspace.fs.stat(uri);
    if (!(type & vscode.FileType.File)) return undefined;
    return target(await vscode.workspace.openTextDocument(uri), location);
  } catch {
    return undefined;
  }
}
