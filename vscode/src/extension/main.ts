import * as vscode from 'vscode';

import { readRequest } from '../messages';
import { KernelTabs, SCHEME } from './kernel-tabs';
import { PANEL_ID } from './panel';
import { Workbench } from './workbench';

export function activate(context: vscode.ExtensionContext): void {
  const tabs = new KernelTabs();
  const outputs = vscode.notebooks.createRendererMessaging('compile-magic-report');
  const workbench = new Workbench(context.extensionUri, tabs, outputs);
  context.subscriptions.push(
    vscode.workspace.registerTextDocumentContentProvider(SCHEME, tabs),
    vscode.window.registerWebviewViewProvider(PANEL_ID, workbench.panel, {
      webviewOptions: { retainContextWhenHidden: true },
    }),
    vscode.commands.registerCommand('compile-magic.openPanel', () =>
      vscode.commands.executeCommand(`${PANEL_ID}.focus`),
    ),
    outputs.onDidReceiveMessage(({ editor, message }) => {
      const request = readRequest(message);
      if (request) workbench.answer(request, editor);
    }),
    vscode.window.onDidChangeActiveNotebookEditor((editor) => workbench.follow(editor)),
    vscode.window.onDidChangeNotebookEditorSelection(({ notebookEditor }) => {
      if (notebookEditor === vscode.window.activeNotebookEditor) workbench.follow(notebookEditor);
    }),
    vscode.workspace.onDidChangeNotebookDocument((event) => workbench.onChange(event)),
    vscode.workspace.onDidCloseNotebookDocument((notebook) => workbench.onClose(notebook)),
  );
  workbench.follow(vscode.window.activeNotebookEditor ?? vscode.window.visibleNotebookEditors[0]);
  workbench.adoptOpenTab().catch(console.error);
}
