/** The side view. It keeps its page in step with one notebook's outputs. */
import * as vscode from 'vscode';

import { readRequest, type Place, type Request, type Update } from '../messages';
import { cellLabel, jsonOf, type Run } from './runs';

export const PANEL_ID = 'compile-magic-panel';

export class Panel implements vscode.WebviewViewProvider {
  private view: vscode.WebviewView | undefined;
  private runs: Run[] = [];
  private notebookName: string | undefined;
  /** The keys of the runs that the page holds; undefined until it listens. */
  private delivered: Set<string> | undefined;
  /** A choice that was made before the page listened. */
  private pending: Update | undefined;

  constructor(
    private readonly root: vscode.Uri,
    private readonly onRequest: (request: Request) => void,
  ) {}

  resolveWebviewView(view: vscode.WebviewView): void {
    this.view = view;
    view.webview.options = { enableScripts: true, localResourceRoots: [this.root] };
    view.webview.html = page(view.webview, this.root);
    view.webview.onDidReceiveMessage((message) => {
      const request = readRequest(message);
      if (request?.type === 'ready') this.greet();
      if (request) this.onRequest(request);
    });
    view.onDidDispose(() => {
      this.view = this.delivered = undefined;
    });
  }

  /** Bring the view up, and leave the focus where it is. */
  async reveal(): Promise<void> {
    await vscode.commands.executeCommand(`${PANEL_ID}.focus`, { preserveFocus: true });
  }

  setRuns(runs: Run[], notebookName: string | undefined): void {
    this.runs = runs;
    this.notebookName = notebookName;
    // A view that is alone in its container shows its title, but not its description.
    if (this.view) this.view.title = notebookName ?? 'Runs';
    const delivered = this.delivered;
    if (!delivered) return;
    // A report can be megabytes, and over Remote SSH each message crosses the network.
    const listed = runs.map((run) => ({
      key: run.key,
      cell: cellLabel(run.cell),
      replacedBy: run.replacedBy,
      json: delivered.has(run.key) ? undefined : jsonOf(run),
    }));
    this.delivered = new Set(runs.map((run) => run.key));
    this.post({ type: 'runs', runs: listed });
  }

  select(run: Run, place?: Place): void {
    const update: Update = { type: 'select', key: run.key, place };
    if (this.delivered) this.post(update);
    else this.pending = update;
  }

  /** The page has loaded, for the first time or after the view was moved. */
  private greet(): void {
    this.delivered = new Set();
    this.setRuns(this.runs, this.notebookName);
    if (this.pending) this.post(this.pending);
    this.pending = undefined;
  }

  post(update: Update): void {
    void this.view?.webview.postMessage(update);
  }
}

function page(webview: vscode.Webview, root: vscode.Uri): string {
  const script = webview.asWebviewUri(vscode.Uri.joinPath(root, 'panel.js'));
  const policy = `default-src 'none'; script-src ${webview.cspSource}; base-uri 'none'`;
  return `<!doctype html>
<html lang="en">
  <head>
    <meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="${policy}">
    <title>compile-magic</title>
  </head>
  <body><script type="module" src="${script.toString()}"></script></body>
</html>`;
}
