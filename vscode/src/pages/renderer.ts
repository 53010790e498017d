/** Shows a report under its cell, in a notebook or the Interactive Window. */
import { mountReport, type Host, type ReportView } from '@compile-magic/viewer';
import { LiveRuns } from '@compile-magic/viewer/notebook';
import type { ActivationFunction } from 'vscode-notebook-renderer';

import type { Live, Request } from '../messages';
import { addFrame } from './frame';
import { editorHost } from './host';

export const activate: ActivationFunction = (context) => {
  const views = new Map<string, ReportView>();
  const send = (request: Request) => context.postMessage?.(request);
  const live = new LiveRuns();
  context.onDidReceiveMessage?.((update: Live) => live.set(update.ids));
  send({ type: 'ready' });
  // Without a way to the extension, the viewer leaves these controls out.
  const host: Host = context.postMessage
    ? {
        ...editorHost(send, live),
        openInPanel: ({ id, kind }, place) => send({ type: 'openInPanel', id, kind, place }),
      }
    : {};

  /** With no id, VS Code means all outputs. */
  function disposeOutputItem(id?: string): void {
    for (const key of id === undefined ? [...views.keys()] : [id]) {
      views.get(key)?.dispose();
      views.delete(key);
    }
  }

  return {
    renderOutputItem(item, element) {
      disposeOutputItem(item.id);
      element.replaceChildren();
      views.set(item.id, mountReport(addFrame(element, 'inline'), item.text(), { host }));
    },
    disposeOutputItem,
  };
};
