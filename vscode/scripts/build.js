// Bundles the extension into dist/, and packs that as the .vsix that ships in the wheel.
import { copyFile, mkdir, readFile, rm, writeFile } from 'node:fs/promises';

import { createVSIX } from '@vscode/vsce';
import { build } from 'esbuild';

const PYTHON_PACKAGE = '../compile_magic';
const shared = { bundle: true, minify: true, target: 'es2022', logLevel: 'warning' };

await rm('dist', { recursive: true, force: true });
await build({
  ...shared,
  entryPoints: ['src/extension/main.ts'],
  outfile: 'dist/extension.cjs',
  platform: 'node',
  external: ['vscode'],
});
// Both pages import the viewer, which splitting puts in one chunk.
await build({
  ...shared,
  entryPoints: ['src/pages/renderer.ts', 'src/pages/panel.ts'],
  outdir: 'dist',
  format: 'esm',
  splitting: true,
  loader: { '.css': 'text' },
});

const manifest = JSON.parse(await readFile('package.json', 'utf8'));
const init = await readFile(`${PYTHON_PACKAGE}/__init__.py`, 'utf8');
manifest.version = /^__version__ = "(\d+\.\d+\.\d+)/m.exec(init)[1];
manifest.files = ['*'];
delete manifest.scripts;
delete manifest.dependencies;
delete manifest.devDependencies;
await writeFile('dist/package.json', JSON.stringify(manifest, null, 2));
await copyFile('media/icon.svg', 'dist/icon.svg');
await copyFile('syntaxes/cpp-edit.json', 'dist/cpp-edit.json');
await copyFile('README.md', 'dist/README.md');
await copyFile('../LICENSE', 'dist/LICENSE.txt');
await copyFile(`${PYTHON_PACKAGE}/_static/viewer-licenses.txt`, 'dist/viewer-licenses.txt');
const valibot = new URL('../LICENSE.md', import.meta.resolve('valibot'));
await copyFile(valibot, 'dist/valibot-license.txt');

await mkdir(`${PYTHON_PACKAGE}/_static`, { recursive: true });
await createVSIX({
  cwd: 'dist',
  packagePath: `${PYTHON_PACKAGE}/_static/compile-magic.vsix`,
  dependencies: false,
  allowMissingRepository: true,
});
