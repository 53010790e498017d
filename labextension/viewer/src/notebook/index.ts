/** What every notebook host does alike. It needs no page, and is small enough to load at start. */
export { EarlierRuns } from './earlier-runs';
export { editCommand } from './edit-command';
export { FILE_ENDINGS } from './file-endings';
export { findLine } from './find-line';
export { LiveRuns } from './live-runs';
