/** The side view's page: the active notebook's runs, as the extension sends them. */
import { mountRuns, readReport } from '@compile-magic/viewer';
import { LiveRuns } from '@compile-magic/viewer/notebook';

import type { Request, Update } from '../messages';
import { addFrame } from './frame';
import { editorHost } from './host';

const editor = acquireVsCodeApi();
const send = (request: Request) => editor.postMessage(request);
const live = new LiveRuns();
const view = mountRuns(addFrame(document.body, 'panel'), {
  host: editorHost(send, live),
  revealRun: ({ key }) => send({ type: 'revealRun', key }),
});
let reports = new Map<string, unknown>();

/** Text that is no report is kept as it is, for the viewer to say why. */
function parsed(json: string): unknown {
  return readReport(json).report ?? json;
}

window.addEventListener('message', ({ data: update, origin }: MessageEvent<Update>) => {
  if (origin !== window.origin) return;
  if (update.type === 'live') {
    live.set(update.ids);
    return;
  }
  if (update.type === 'select') {
    view.select(update.key, update.place);
    return;
  }
  const runs = update.runs.map(({ key, json, ...rest }) => ({
    key,
    ...rest,
    data: json === undefined ? reports.get(key) : parsed(json),
  }));
  reports = new Map(runs.map(({ key, data }) => [key, data]));
  view.setRuns(runs);
});

send({ type: 'ready' });
