/** What the pages and the extension say to each other. */
import * as v from 'valibot';

const index = v.pipe(v.number(), v.safeInteger(), v.minValue(0));

const place = v.object({
  tab: v.optional(v.picklist(['summary', 'kernels', 'time', 'compiler', 'diff'])),
  variant: v.optional(index),
  kernel: v.optional(index),
});

const document = v.object({
  filename: v.string(),
  language: v.picklist(['python', 'cpp', 'metal', 'mlir', 'llvm', 'ptx', 'asm', 'json', 'text']),
  text: v.string(),
  line: v.number(),
});

const location = v.object({
  line: v.number(),
  code: v.nullable(v.string()),
  excerpt: v.nullable(v.object({ first_line: v.number(), text: v.string() })),
  cellId: v.nullable(v.string()),
  executionCount: v.nullable(v.number()),
  path: v.nullable(v.string()),
});

const request = v.variant('type', [
  v.object({ type: v.literal('ready') }),
  v.object({ type: v.literal('openInPanel'), id: v.string(), kind: v.string(), place }),
  v.object({ type: v.literal('revealRun'), key: v.string() }),
  v.object({ type: v.literal('openKernel'), document }),
  v.object({
    type: v.literal('diffKernels'),
    before: document,
    after: document,
    title: v.string(),
  }),
  v.object({ type: v.literal('editKernel'), id: v.string(), kernel: v.string() }),
  v.object({ type: v.literal('insertCells'), id: v.string(), sources: v.array(v.string()) }),
  v.object({ type: v.literal('openSourceLine'), location }),
  v.object({ type: v.literal('download'), document }),
  v.object({ type: v.literal('copy'), text: v.string() }),
]);

/** All that a page can ask for. Each is the answer to a click, and none names a command. */
export type Request = v.InferOutput<typeof request>;
export type Place = v.InferOutput<typeof place>;
export type Code = v.InferOutput<typeof document>;
export type Location = v.InferOutput<typeof location>;

/** A request's fields come from an untrusted report, so its shape is checked on arrival. */
export function readRequest(message: unknown): Request | undefined {
  const result = v.safeParse(request, message);
  return result.success ? result.output : undefined;
}

/** The ids of the reports that were made in this window, which their kernels should still hold. */
export interface Live {
  type: 'live';
  ids: string[];
}

/** What the extension tells the side view. A run's `json` is sent only the first time. */
export type Update =
  | { type: 'runs'; runs: { key: string; cell: string; replacedBy?: string; json?: string }[] }
  | Live
  | { type: 'select'; key: string; place?: Place };
