// Builds the viewer as modules for hosts to bundle, and as a script for the offline page and Colab.
import { build } from 'esbuild';
import { readFile, writeFile } from 'node:fs/promises';

const STATIC = '../../compile_magic/_static';

/** Style sheets are imported as minified text, for `CSSStyleSheet.replaceSync`. */
const cssAsText = {
  name: 'css-as-text',
  setup({ onLoad, esbuild }) {
    onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const css = await readFile(path, 'utf8');
      const { code } = await esbuild.transform(css, { loader: 'css', minify: true });
      return { contents: code, loader: 'text' };
    });
  },
};
const shared = {
  bundle: true,
  minify: true,
  target: 'es2022',
  plugins: [cssAsText],
  logLevel: 'warning',
};

const { metafile } = await build({
  ...shared,
  entryPoints: ['src/index.ts'],
  format: 'esm',
  outfile: 'dist/index.js',
  metafile: true,
});

await build({
  ...shared,
  entryPoints: ['src/notebook/index.ts'],
  format: 'esm',
  outfile: 'dist/notebook.js',
});

// The libraries' licences ask that their notices travel with their code.
const folders = Object.keys(metafile.inputs).flatMap(
  (path) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? [],
);
const notices = new Map();
for (const folder of [...new Set(folders)].sort()) {
  const text = (await readFile(`${folder}/LICENSE`, 'utf8')).trim();
  notices.set(text, [...(notices.get(text) ?? []), folder.split('node_modules/').pop()]);
}
const licences = [...notices]
  .map(([text, names]) => `${names.join(', ')}\n\n${text}`)
  .join('\n\n\n');

await build({
  ...shared,
  entryPoints: ['src/standalone.ts'],
  format: 'iife',
  globalName: 'compileMagic',
  outfile: `${STATIC}/viewer.js`,
  footer: { js: `/*\n${licences}\n*/` },
});
await writeFile(`${STATIC}/viewer-licenses.txt`, `${licences}\n`);
