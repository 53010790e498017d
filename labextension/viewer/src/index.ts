/**
 * The viewer of compile-magic's reports. It knows no host.
 *
 * A view lives in a shadow root of the element that it is given, and styles itself with
 * constructed style sheets, so it needs neither `unsafe-inline` nor `unsafe-eval`, nor a nonce.
 *
 * Theme: set `color-scheme: light` or `dark` on the element or an ancestor. That is enough. To
 * match a host exactly, also set any of these; `styles/theme.css` has their defaults.
 *
 * - `--compile-magic-background`, `-surface` (cards, toolbars), `-border`, `-text`, `-muted`
 * - `--compile-magic-accent` (links, focus, compiled bars), `-selection` (a chosen row's background)
 * - `--compile-magic-good`, `-warning`, `-bad`
 * - `--compile-magic-outline`: for high contrast, a line around controls and chosen rows
 * - `--compile-magic-font`, `-font-size`, `-code-font`
 * - `--compile-magic-keyword`, `-string`, `-number`, `-comment`, `-function`, `-type`
 */
export type * from './generated/model';
export type { CodeDocument, Host, Place, SourceLocation, Tab } from './host';
export { mountReport, mountRuns } from './mount';
export type { ReportOptions, ReportView, RunsOptions, RunsView } from './mount';
export { MAX_BYTES, MAX_KERNELS, MIME_TYPE, readReport } from './report/read';
export type { Reading } from './report/read';
export type { Run } from './report/runs';
