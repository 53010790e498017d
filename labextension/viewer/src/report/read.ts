import type { Report } from '../generated/model';
import { validate } from '../generated/validate';
import { upgrade } from './migrations';
import { unpack } from './packing';

export const MIME_TYPE = 'application/vnd.compile-magic.report+json';
export const MAX_BYTES = 32_000_000;
export const MAX_KERNELS = 20_000;
const SCHEMA_VERSION = 1;

/** A valid report with every default filled in, or a sentence on why there is none. */
export type Reading = { report: Report; error?: never } | { report?: never; error: string };

const readings = new WeakMap<object, Reading>();

/**
 * Check untrusted data, given as an object or as JSON text. Never throws, and never changes the
 * data. The same object gives the same reading at no cost.
 */
export function readReport(data: unknown): Reading {
  if (typeof data === 'string') return readText(data);
  if (typeof data !== 'object' || data === null) return NOT_OURS;
  let reading = readings.get(data);
  if (!reading) {
    try {
      reading = readText(JSON.stringify(data));
    } catch {
      reading = damaged('it is nested too deeply');
    }
    readings.set(data, reading);
    if (reading.report) readings.set(reading.report, reading);
  }
  return reading;
}

const NOT_OURS = { error: 'This is not a compile-magic report: it has no schema_version.' };

function damaged(cause: string): Reading {
  return { error: `This report is damaged: ${cause}. Run its cell again.` };
}

function tooLarge(limit: string): Reading {
  return { error: `This report is too large to show: the limit is ${limit}.` };
}

function readText(text: string): Reading {
  if (exceedsSize(text)) return tooLarge(`${MAX_BYTES / 1e6} MB of JSON`);
  let data: unknown;
  try {
    data = JSON.parse(text.replace(/^\uFEFF/, ''));
  } catch {
    return damaged('it is cut short, or is not JSON');
  }
  if (typeof data !== 'object' || data === null || !('schema_version' in data)) return NOT_OURS;
  if (typeof data.schema_version === 'number' && data.schema_version > SCHEMA_VERSION) {
    return {
      error:
        `This report is of a newer version (${data.schema_version}) than this viewer reads ` +
        `(${SCHEMA_VERSION}). Upgrade compile-magic to open it.`,
    };
  }
  try {
    unpack(data, MAX_BYTES);
  } catch {
    return damaged('its packed parts cannot be read');
  }
  if (!validate(data)) {
    const [first] = validate.errors ?? [];
    const field = first?.instancePath.slice(1, 200).replaceAll('/', '.') || 'it';
    return damaged(`${field} ${first?.message ?? 'is invalid'}`);
  }
  const kernels = data.variants.reduce((sum, variant) => sum + variant.kernels.length, 0);
  if (kernels > MAX_KERNELS) return tooLarge(`${MAX_KERNELS.toLocaleString('en-US')} kernels`);
  upgrade(data);
  return { report: data };
}

function exceedsSize(text: string): boolean {
  // A UTF-16 unit takes one to three bytes, so most texts need no encoding.
  if (text.length * 3 <= MAX_BYTES) return false;
  return text.length > MAX_BYTES || new TextEncoder().encode(text).length > MAX_BYTES;
}
