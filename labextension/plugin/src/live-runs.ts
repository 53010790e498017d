/** Which reports the notebooks' kernels have made since they last started. */
import { LiveRuns } from '@compile-magic/viewer/notebook';
import type { NotebookPanel } from '@jupyterlab/notebook';

import { reportIn } from './notebook';
import { peek } from './viewer';

export const liveRuns = new LiveRuns();
const processes = new Map<NotebookPanel, string>();

/** A kernel outlives a reload of the page, so its reports' ids are kept with the tab. */
function idsOf(process: string): string[] {
  return sessionStorage.getItem(`compile-magic:${process}`)?.split(' ') ?? [];
}

export function watchKernel(notebook: NotebookPanel): void {
  function setProcess(process?: string) {
    if (process) processes.set(notebook, process);
    else processes.delete(notebook);
    liveRuns.set([...processes.values()].flatMap(idsOf));
  }
  const { sessionContext } = notebook;
  sessionContext.iopubMessage.connect((_, message) => {
    // A restart keeps the kernel's id, but not the session that its messages name.
    const process = message.header.session;
    const id = peek(reportIn(message), 'id');
    if (typeof id === 'string') {
      sessionStorage.setItem(`compile-magic:${process}`, [...idsOf(process), id].join(' '));
    }
    if (id !== undefined || processes.get(notebook) !== process) setProcess(process);
  });
  sessionContext.kernelChanged.connect(() => setProcess());
  notebook.disposed.connect(() => setProcess());
}
