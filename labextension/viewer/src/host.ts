import type { Excerpt, Report } from './generated/model';

export type Tab = 'summary' | 'kernels' | 'time' | 'compiler' | 'diff';

/** A place in a report. Plain JSON, so that it can cross from one frame to another. */
export interface Place {
  tab?: Tab;
  /** An index into `Report.variants`. */
  variant?: number;
  /** An index into that variant's kernels. */
  kernel?: number;
}

/** A kernel, a stage or a whole report, as a file. */
export interface CodeDocument {
  /** Letters, digits, `_`, `-` and `.` only, with an extension. */
  filename: string;
  language: 'python' | 'cpp' | 'metal' | 'mlir' | 'llvm' | 'ptx' | 'asm' | 'json' | 'text';
  text: string;
  /** Where the computation starts, from 1. */
  line: number;
}

/** A line of the user's or a library's source. Every field comes from the untrusted report. */
export interface SourceLocation {
  /** `In [3]` for a cell, else a path relative to its package. */
  file: string;
  /** From 1. */
  line: number;
  code: string | null;
  /** The lines around it, as they were at the time of the run. */
  excerpt: Excerpt | null;
  cellId: string | null;
  executionCount: number | null;
  /** Where an editor finds the file; `~` is the home folder. Null for a cell. */
  path: string | null;
}

/** What a host can do for the viewer. A control shows only if its callback is given. */
export interface Host {
  /** Show the same place in the side panel. */
  openInPanel?: (report: Report, place: Place) => void;
  /** Open a kernel or a stage in an editor tab. */
  openKernel?: (document: CodeDocument) => void;
  /** Compare two kernels in the host's own diff editor. The title names both runs. */
  diffKernels?: (before: CodeDocument, after: CodeDocument, title: string) => void;
  /** Run the kernel's `editCommand` in a new cell, below the one that holds the report. */
  editKernel?: (report: Report, kernel: string) => void;
  /** Answer, now and on each change until the result is called, whether `editKernel` can work. */
  canEditKernel?: (report: Report, onAnswer: (can: boolean) => void) => () => void;
  /** Put code in new cells, below the one that holds the report. None of them is run. */
  insertCells?: (report: Report, cells: string[]) => void;
  /** Go to a line of a cell or file. */
  openSourceLine?: (location: SourceLocation) => void;
  /** Whether `openSourceLine` can reach a line. The default is that it reaches all. */
  canOpenSourceLine?: (location: SourceLocation) => boolean;
  /** Save a file. The default is the browser's download. */
  download?: (document: CodeDocument) => void;
  /** Copy text. The default is the browser's clipboard. */
  copy?: (text: string) => void;
}
