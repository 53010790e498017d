import type { Host, Place, SourceLocation } from '@compile-magic/viewer';
import { editCommand } from '@compile-magic/viewer/notebook';
import { ILabShell, ILayoutRestorer } from '@jupyterlab/application';
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, MainAreaWidget, Notification, WidgetTracker } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { CommandToolbarButton, launchIcon, SidePanel } from '@jupyterlab/ui-components';
import { Panel, Widget } from '@lumino/widgets';

import { icon } from './icon';
import { liveRuns, watchKernel } from './live-runs';
import {
  cellOf,
  colourEdits,
  goToCell,
  insertBelow,
  keepEarlierRuns,
  onKernelsShown,
  revealVerdicts,
  runBelow,
  runsOf,
} from './notebook';
import { outputFactory } from './output';
import { RunsWidget } from './runs';
import { shareKeyboardWithViews } from './shortcuts';
import { peek } from './viewer';
import { VisibleNotebook } from './visible-notebook';

const PANEL_ID = 'compile-magic-panel';
const TITLE = 'Compiled Kernels';
const OPEN_PANEL = 'compile-magic:open-panel';
const MOVE_TO_MAIN = 'compile-magic:move-to-main-area';
const NO_CELL = 'That cell is not in the current notebook.';
const CHANGED = 'That line has changed since the run, or is gone. Run its cell again.';

function say(message: string): void {
  Notification.info(message, { autoClose: 5000 });
}

function activate(
  { shell, commands }: JupyterFrontEnd,
  notebooks: INotebookTracker,
  rendermime: IRenderMimeRegistry,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  labShell: ILabShell | null,
): void {
  const visible = new VisibleNotebook(notebooks, labShell);
  async function goTo(cellId: string | undefined, at?: SourceLocation) {
    const notebook = visible.current;
    if (!notebook || cellId === undefined) {
      say(at ? CHANGED : NO_CELL);
      return;
    }
    shell.activateById(notebook.id);
    if (!(await goToCell(notebook, cellId, at))) say(CHANGED);
  }
  const host: Host = {
    // A library's file is on the kernel's machine, and mostly outside the server's folder.
    canOpenSourceLine: ({ file }) => file.startsWith('In ['),
    openSourceLine: (location) => void goTo(cellOf(visible.current, location), location),
    canEditKernel: liveRuns.canEditKernel,
    editKernel({ id, number }, kernel) {
      const notebook = visible.current;
      const cellId = runsOf(notebook).find(({ data }) => peek(data, 'id') === id)?.cellId;
      const command = editCommand(kernel, number);
      if (!notebook || !cellId || !command) {
        say(NO_CELL);
        return;
      }
      shell.activateById(notebook.id);
      void runBelow(notebook, cellId, command);
    },
    insertCells({ id }, sources) {
      const notebook = visible.current;
      const cellId = runsOf(notebook).find(({ data }) => peek(data, 'id') === id)?.cellId;
      if (!notebook || !cellId) {
        say(NO_CELL);
        return;
      }
      shell.activateById(notebook.id);
      void insertBelow(notebook, cellId, sources);
    },
  };
  const createRuns = () =>
    new RunsWidget({ notebooks, visible, host, goToCell: (id) => void goTo(id) });

  const sideRuns = createRuns();
  const panel = sidePanel(sideRuns);
  shell.add(panel, 'right', { rank: 250, type: TITLE });
  restorer?.add(panel, PANEL_ID);
  const tabs = new WidgetTracker<MainAreaWidget<RunsWidget>>({ namespace: 'compile-magic' });

  /** Bring the panel into view, wherever it is. The keyboard stays where it was. */
  function reveal(): RunsWidget {
    const tab = tabs.currentWidget;
    const holder = tab ?? panel;
    if (!holder.isVisible) shell.activateById(holder.id);
    return tab?.content ?? sideRuns;
  }
  const open = (data: unknown, place: Place) => void reveal().open(data, place);

  rendermime.addFactory(outputFactory({ ...host, openInPanel: open }));
  shareKeyboardWithViews();
  keepEarlierRuns();
  revealVerdicts();
  notebooks.widgetAdded.connect((_, notebook) => {
    watchKernel(notebook);
    colourEdits(notebook);
    onKernelsShown(notebook, (data) => notebook === visible.current && open(data, {}));
  });

  commands.addCommand(OPEN_PANEL, {
    label: `Show ${TITLE} Panel`,
    execute: () => reveal().focus(),
  });
  palette?.addItem({ command: OPEN_PANEL, category: 'compile-magic' });

  // Jupyter Notebook's main area holds one document and no more.
  if (!labShell) return;
  commands.addCommand(MOVE_TO_MAIN, {
    label: `Move ${TITLE} Panel to the Main Area`,
    execute: async () => {
      if (!tabs.currentWidget) {
        const tab = new MainAreaWidget({ content: createRuns() });
        tab.id = 'compile-magic-tab';
        Object.assign(tab.content.title, { label: TITLE, icon });
        tab.content.title.changed.connect((title) => {
          title.label = title.caption ? `${TITLE}: ${title.caption}` : TITLE;
        });
        labShell.add(tab, 'main', { mode: 'split-right' });
        await tabs.add(tab);
      }
      if (panel.isVisible) {
        const isLeft = [...labShell.widgets('left')].includes(panel);
        if (isLeft) labShell.collapseLeft();
        else labShell.collapseRight();
      }
      const { shown } = sideRuns;
      if (shown) open(shown.data, shown.place);
      else reveal();
    },
  });
  palette?.addItem({ command: MOVE_TO_MAIN, category: 'compile-magic' });
  void restorer?.restore(tabs, { command: MOVE_TO_MAIN, name: () => 'tab' });
  panel.toolbar.addItem(
    'move',
    new CommandToolbarButton({ commands, id: MOVE_TO_MAIN, icon: launchIcon, label: '' }),
  );
}

function sidePanel(runs: RunsWidget): SidePanel {
  const panel = new SidePanel({ content: new Panel() });
  panel.id = PANEL_ID;
  Object.assign(panel.title, { caption: TITLE, icon });
  const heading = new Widget();
  heading.addClass('compile-magic-title');
  heading.node.textContent = TITLE;
  const notebookName = heading.node.appendChild(document.createElement('span'));
  runs.title.changed.connect(({ caption }) => {
    notebookName.textContent = notebookName.title = caption;
  });
  panel.toolbar.addItem('title', heading);
  panel.addWidget(runs);
  return panel;
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'compile-magic-jupyterlab:plugin',
  description: "Shows compile-magic's reports under their cells and in a side panel.",
  autoStart: true,
  requires: [INotebookTracker, IRenderMimeRegistry],
  optional: [ICommandPalette, ILayoutRestorer, ILabShell],
  activate,
};

export default plugin;
