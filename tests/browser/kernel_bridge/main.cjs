// Gives notebooks and the Interactive Window a real kernel, through the API that the Jupyter
// extension uses. `command.json` is written by the tests, and starts `execute.py`.
const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const vscode = require('vscode');

const [python, ...args] = require('./command.json');

function output(bundle) {
  const { text, json } = vscode.NotebookCellOutputItem;
  return new vscode.NotebookCellOutput(
    Object.entries(bundle).map(([mime, data]) => (mime.endsWith('json') ? json : text)(data, mime)),
  );
}

async function execute([cell], _notebook, controller) {
  const execution = controller.createNotebookCellExecution(cell);
  execution.start();
  const { stdout } = await promisify(execFile)(python, [...args, cell.document.getText()]);
  const { shown, execution_count, payload = [] } = JSON.parse(stdout);
  execution.executionOrder = execution_count;
  await execution.replaceOutput(shown.map(output));
  for (const { text } of payload.filter(({ replace }) => replace)) {
    const edit = new vscode.WorkspaceEdit();
    edit.replace(cell.document.uri, new vscode.Range(0, 0, cell.document.lineCount, 0), text);
    await vscode.workspace.applyEdit(edit);
  }
  execution.end(true);
}

async function runLastCell(notebookEditor) {
  const { notebookType, cellCount, uri } = notebookEditor.notebook;
  const kernel = { notebookEditor, id: notebookType, extension: 'tests.kernel-bridge' };
  await vscode.commands.executeCommand('notebook.selectKernel', kernel);
  const ranges = [{ start: cellCount - 1, end: cellCount }];
  await vscode.commands.executeCommand('notebook.cell.execute', { ranges, document: uri });
}

/** As when a script sends a cell: the window opens beside it and does not take the focus. */
async function showKernelsInteractively() {
  const where = { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true };
  const { notebookUri, notebookEditor } = await vscode.commands.executeCommand(
    'interactive.open',
    where,
  );
  const cell = new vscode.NotebookCellData(vscode.NotebookCellKind.Code, '%show_kernels', 'python');
  const edit = new vscode.WorkspaceEdit();
  edit.set(notebookUri, [vscode.NotebookEdit.insertCells(0, [cell])]);
  await vscode.workspace.applyEdit(edit);
  await runLastCell(notebookEditor);
}

exports.activate = () => {
  for (const type of ['jupyter-notebook', 'interactive']) {
    vscode.notebooks.createNotebookController(type, type, 'Test kernel', execute);
  }
  const { registerCommand } = vscode.commands;
  registerCommand('kernel-bridge.run', () => runLastCell(vscode.window.activeNotebookEditor));
  registerCommand('kernel-bridge.interactive', showKernelsInteractively);
};
