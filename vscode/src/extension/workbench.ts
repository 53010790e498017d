/** Which notebook the side view shows, and what a click in a report does in the editor. */
import { editCommand } from '@compile-magic/viewer/notebook';
import * as vscode from 'vscode';

import type { Live, Location, Request } from '../messages';
import { saveAs, type KernelTabs } from './kernel-tabs';
import { LiveReports } from './live-reports';
import { Panel } from './panel';
import { identityOf, runsOf, runsOfCell } from './runs';
import { findInCells, findInFile } from './source-lines';

// A notification runs the command links in its text, so it never quotes a report.
const CHANGED = 'That line has changed since the run, or is gone. Run its cell again.';
const NO_FILE = 'That Python file is not on this machine. The report shows the lines that it used.';

function visibleEditor(notebook: vscode.NotebookDocument): vscode.NotebookEditor | undefined {
  return vscode.window.visibleNotebookEditors.find((editor) => editor.notebook === notebook);
}

/** A collapsed cell, as in the Interactive Window, has no editor to select a line in. */
async function expandInput({ index, notebook }: vscode.NotebookCell): Promise<void> {
  const cells = { ranges: [{ start: index, end: index + 1 }], document: notebook.uri };
  await vscode.commands.executeCommand('notebook.cell.expandCellInput', cells);
}

export class Workbench {
  readonly panel: Panel;
  /** The last active notebook: it stays while a kernel or a library file has the focus. */
  private notebook: vscode.NotebookDocument | undefined;
  private column = vscode.ViewColumn.One;
  /** The active cell that the side view has already answered to. */
  private followed: vscode.NotebookCell | undefined;
  /** The keys of the runs that were in the notebook at its last change. */
  private known = new Set<string>();
  private readonly live = new LiveReports();

  constructor(
    root: vscode.Uri,
    private readonly tabs: KernelTabs,
    private readonly outputs: vscode.NotebookRendererMessaging,
  ) {
    this.panel = new Panel(root, (request) => this.answer(request));
  }

  follow(editor: vscode.NotebookEditor | undefined): void {
    if (!editor) return;
    this.adopt(editor);
    const [cell] = editor.notebook.getCells(editor.selection);
    if (!cell || cell === this.followed) return;
    this.followed = cell;
    const [run] = runsOfCell(cell);
    if (run) this.panel.select(run);
  }

  /** After a reload, the notebook may be behind another tab, and so have no editor yet. */
  async adoptOpenTab(): Promise<void> {
    const tabs = vscode.window.tabGroups.all.flatMap((group) => group.tabs);
    const input = tabs
      .map((tab) => tab.input)
      .find((each) => each instanceof vscode.TabInputNotebook);
    const notebook = input && (await vscode.workspace.openNotebookDocument(input.uri));
    if (!notebook || this.notebook) return;
    this.notebook = notebook;
    this.refresh();
  }

  onChange({ notebook, cellChanges }: vscode.NotebookDocumentChangeEvent): void {
    if (this.live.note(notebook, cellChanges)) this.announceLive();
    // Outputs arrive in a cell that is already there only when it runs, not when a file opens.
    const fresh = cellChanges
      .flatMap(({ cell, outputs }) => (outputs ? runsOfCell(cell) : []))
      .filter((run) => !this.known.has(run.key));
    // Code is sent to the Interactive Window from a script, which keeps the focus.
    const editor = visibleEditor(notebook);
    if (editor && fresh.length > 0 && !vscode.window.activeNotebookEditor) this.adopt(editor);
    if (notebook !== this.notebook) {
      if (fresh.length > 0) runsOf(notebook); // So that a rerun out of sight keeps them too.
      return;
    }
    this.refresh();
    const kernels = fresh.findLast((run) => identityOf(run).kind === 'kernels');
    if (kernels) {
      this.panel.select(kernels, { tab: 'kernels' });
      void this.panel.reveal();
    }
  }

  onClose(notebook: vscode.NotebookDocument): void {
    this.live.forget(notebook);
    if (notebook !== this.notebook) return;
    this.notebook = this.followed = undefined;
    this.refresh();
  }

  /** Act on a click in the side view, or in an output of the given editor. */
  answer(request: Request, editor?: vscode.NotebookEditor): void {
    if (request.type === 'ready') {
      this.announceLive();
      return;
    }
    if (editor) this.adopt(editor);
    this.act(request).catch((error: unknown) => {
      console.error(error);
      void vscode.window.showErrorMessage(
        'compile-magic could not open or save that. The Extension Host log has the cause.',
      );
    });
  }

  private adopt(editor: vscode.NotebookEditor): void {
    this.column = editor.viewColumn ?? this.column;
    if (editor.notebook === this.notebook) return;
    this.notebook = editor.notebook;
    this.refresh();
  }

  private refresh(): void {
    const runs = runsOf(this.notebook);
    this.known = new Set(runs.map((run) => run.key));
    this.panel.setRuns(runs, this.notebook?.uri.path.split('/').pop());
  }

  private announceLive(): void {
    const update: Live = { type: 'live', ids: this.live.ids };
    this.panel.post(update);
    void this.outputs.postMessage(update);
  }

  /** Code opens in another column than the notebook, so that both stay in sight. */
  private get beside(): vscode.ViewColumn {
    const { One, Two } = vscode.ViewColumn;
    return this.column === Two ? One : Two;
  }

  private async act(request: Request): Promise<void> {
    switch (request.type) {
      case 'openInPanel': {
        const run = runsOf(this.notebook).find((candidate) => {
          const { id, kind } = identityOf(candidate);
          return id === request.id && kind === request.kind && !candidate.replacedBy;
        });
        this.followed = run?.cell;
        if (run) this.panel.select(run, request.place);
        return this.panel.reveal();
      }
      case 'revealRun': {
        const run = runsOf(this.notebook).find(({ key }) => key === request.key);
        return run && this.revealCell(run.cell);
      }
      case 'openKernel':
        return this.tabs.open(request.document, this.beside);
      case 'diffKernels':
        return this.tabs.diff(request.before, request.after, request.title, this.beside);
      case 'editKernel':
        return this.editKernel(request.id, request.kernel);
      case 'insertCells': {
        const run = runsOf(this.notebook).find((each) => identityOf(each).id === request.id);
        return run && this.insertBelow(run.cell, request.sources);
      }
      case 'openSourceLine':
        return this.openLine(request.location);
      case 'download':
        return saveAs(request.document);
      case 'copy':
        return vscode.env.clipboard.writeText(request.text);
    }
  }

  private async revealCell(cell: vscode.NotebookCell): Promise<void> {
    // The side view stays on its run, even where this cell has another.
    this.followed = cell;
    const range = new vscode.NotebookRange(cell.index, cell.index + 1);
    const editor =
      visibleEditor(cell.notebook) ??
      (await vscode.window.showNotebookDocument(cell.notebook, {
        viewColumn: this.column,
        selections: [range],
      }));
    editor.selection = range;
    editor.revealRange(range, vscode.NotebookEditorRevealType.InCenterIfOutsideViewport);
  }

  private async insertBelow(cell: vscode.NotebookCell, sources: string[]): Promise<void> {
    const { notebook, index } = cell;
    const { Code } = vscode.NotebookCellKind;
    const cells = sources.map((source) => new vscode.NotebookCellData(Code, source, 'python'));
    const edit = new vscode.WorkspaceEdit();
    edit.set(notebook.uri, [vscode.NotebookEdit.insertCells(index + 1, cells)]);
    if (!(await vscode.workspace.applyEdit(edit))) throw new Error('The notebook is read-only.');
    await this.revealCell(notebook.cellAt(index + 1));
  }

  /** The command is built here, so that a page cannot have other code run. */
  private async editKernel(id: string, kernel: string): Promise<void> {
    const run = runsOf(this.notebook).find((each) => identityOf(each).id === id);
    const number = run && identityOf(run).number;
    const command = typeof number === 'number' && editCommand(kernel, number);
    if (!run || !command || !this.live.ids.includes(id)) return;
    const { notebook, index } = run.cell;
    await this.insertBelow(run.cell, [command]);
    const cells = { ranges: [{ start: index + 1, end: index + 2 }], document: notebook.uri };
    await vscode.commands.executeCommand('notebook.cell.execute', cells);
  }

  private async openLine(location: Location): Promise<void> {
    const inCell =
      location.path === null && this.notebook ? findInCells(this.notebook, location) : undefined;
    const found = location.path === null ? inCell : await findInFile(location.path, location);
    if (!found?.selection) {
      void vscode.window.showWarningMessage(found || location.path === null ? CHANGED : NO_FILE);
    }
    if (!found) return;
    if (inCell) {
      await this.revealCell(inCell.cell);
      await expandInput(inCell.cell);
    }
    const viewColumn = inCell ? this.column : this.beside;
    await vscode.window.showTextDocument(found.document, {
      selection: found.selection,
      viewColumn,
    });
  }
}
