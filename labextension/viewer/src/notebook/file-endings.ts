import type { CodeDocument } from '../host';

export const FILE_ENDINGS: Record<CodeDocument['language'], string> = {
  python: 'py',
  cpp: 'cpp',
  metal: 'metal',
  mlir: 'mlir',
  llvm: 'll',
  ptx: 'ptx',
  asm: 's',
  json: 'json',
  text: 'txt',
};
