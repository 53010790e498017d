import type { Host } from '@compile-magic/viewer';
import type { LiveRuns } from '@compile-magic/viewer/notebook';

import type { Request } from '../messages';

/** The viewer's actions, handed to the extension: a page cannot reach the editor itself. */
export function editorHost(send: (request: Request) => void, live: LiveRuns): Host {
  return {
    openKernel: (document) => send({ type: 'openKernel', document }),
    diffKernels: (before, after, title) => send({ type: 'diffKernels', before, after, title }),
    editKernel: ({ id }, kernel) => send({ type: 'editKernel', id, kernel }),
    insertCells: ({ id }, sources) => send({ type: 'insertCells', id, sources }),
    canEditKernel: live.canEditKernel,
    openSourceLine: (location) => send({ type: 'openSourceLine', location }),
    canOpenSourceLine: ({ file, cellId, path }) => (cellId ?? path) !== null || /^In \[/.test(file),
    download: (document) => send({ type: 'download', document }),
    copy: (text) => send({ type: 'copy', text }),
  };
}
