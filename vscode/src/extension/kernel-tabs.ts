/** Generated code in read-only tabs, and in the editor's own diff view. */
import { createHash } from 'node:crypto';
import { homedir } from 'node:os';

import { FILE_ENDINGS } from '@compile-magic/viewer/notebook';
import * as vscode from 'vscode';

import type { Code } from '../messages';

export const SCHEME = 'compile-magic';

/**
 * A file's ending picks its language, also one that another extension adds. It is taken from our
 * table and not from the report, so that a report cannot choose which editor opens.
 */
function fileName({ filename, language }: Code): string {
  const stem = filename.replace(/\.[^.]*$/, '').replace(/[^\w.-]|^\./g, '_');
  return `${stem.slice(0, 120) || 'kernel'}.${FILE_ENDINGS[language]}`;
}

export class KernelTabs implements vscode.TextDocumentContentProvider {
  private readonly texts = new Map<string, string>();

  provideTextDocumentContent(uri: vscode.Uri): string {
    return this.texts.get(uri.path) ?? 'Open this kernel again from its report.\n';
  }

  async open(code: Code, viewColumn: vscode.ViewColumn): Promise<void> {
    const document = await vscode.workspace.openTextDocument(this.hold(code));
    const line = Math.max(Math.trunc(code.line) - 1, 0);
    const selection = document.validateRange(new vscode.Range(line, 0, line, 0));
    const editor = await vscode.window.showTextDocument(document, { viewColumn, selection });
    editor.revealRange(selection, vscode.TextEditorRevealType.AtTop);
  }

  async diff(
    before: Code,
    after: Code,
    runs: string,
    viewColumn: vscode.ViewColumn,
  ): Promise<void> {
    const title = runs.replace(/\s+/g, ' ').slice(0, 200);
    const sides = [this.hold(before), this.hold(after)];
    await vscode.commands.executeCommand('vscode.diff', ...sides, title, { viewColumn });
  }

  /** The hash keeps two runs' kernels of one name apart, and gives one kernel one tab. */
  private hold(code: Code): vscode.Uri {
    const hash = createHash('sha256').update(code.text).digest('hex').slice(0, 12);
    const uri = vscode.Uri.from({ scheme: SCHEME, path: `/${hash}/${fileName(code)}` });
    this.texts.set(uri.path, code.text);
    return uri;
  }
}

/** The only write that the extension makes, and only to the place that the user picks. */
export async function saveAs(code: Code): Promise<void> {
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri ?? vscode.Uri.file(homedir());
  const defaultUri = vscode.Uri.joinPath(folder, fileName(code));
  const target = await vscode.window.showSaveDialog({ defaultUri });
  if (target) await vscode.workspace.fs.writeFile(target, new TextEncoder().encode(code.text));
}
