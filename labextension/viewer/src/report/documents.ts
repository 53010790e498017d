/** A report's code, as files. */
import type { Kernel, Report, Stage } from '../generated/model';
import type { CodeDocument } from '../host';
import { FILE_ENDINGS } from '../notebook/file-endings';
import type { Lane } from './timeline';
import { traceOf } from './trace';

type Language = CodeDocument['language'];

const KERNEL_LANGUAGES: Record<Kernel['language'], Language> = {
  triton: 'python',
  cpp: 'cpp',
  metal: 'metal',
  extern: 'python',
};

function named(name: string, language: Language, text: string, line = 1): CodeDocument {
  const stem = name.replace(/[^\w-]+/g, '_').slice(0, 120) || 'kernel';
  return { filename: `${stem}.${FILE_ENDINGS[language]}`, language, text, line: Math.max(1, line) };
}

function sourceText(report: Report, id: string | null): string | undefined {
  return id !== null && Object.hasOwn(report.sources, id) ? report.sources[id] : undefined;
}

export function kernelDocument(report: Report, kernel: Kernel): CodeDocument | null {
  const text = sourceText(report, kernel.source_id);
  const language = KERNEL_LANGUAGES[kernel.language];
  return text === undefined ? null : named(kernel.name, language, text, kernel.body_line);
}

export function stageDocument(report: Report, stage: Stage, kernel?: Kernel): CodeDocument | null {
  const text = sourceText(report, stage.source_id);
  const language = Object.hasOwn(FILE_ENDINGS, stage.language)
    ? (stage.language as Language)
    : 'text';
  const name = kernel ? `${kernel.name}-${stage.name}` : stage.name;
  if (text === undefined) return null;
  return named(name, language, text, stage.name === 'wrapper' ? firstLaunchingLine(text) : 1);
}

/** A wrapper opens with imports and a copy of every kernel. What calls them comes after. */
function firstLaunchingLine(wrapper: string): number {
  return wrapper.split('\n').findIndex((line) => /^ *def (call|partition_\d+)\(/.test(line)) + 1;
}

export function traceDocument(report: Report, lanes: readonly Lane[]): CodeDocument {
  return named(`${report.name ?? 'step'}-trace`, 'json', traceOf(lanes));
}

export function reportDocument(report: Report): CodeDocument {
  return named(report.name ?? 'report', 'json', JSON.stringify(report));
}
