import assert from 'node:assert/strict';
import { test } from 'node:test';

import { count, dotted, orDash, partsOf, percent, ratio, seconds, size } from '../src/format';
import { extent, largest } from '../src/scale';

const plain = (text: string) => text.replaceAll('\u00a0', ' ');

void test('a figure has three digits, and takes the next unit when it rounds up to it', () => {
  const times = [0.0121, 0.99951, 1234.5, 9.996e-6, 4e-8].map(seconds).map(plain);
  assert.deepEqual(times, ['12.1 ms', '1.00 s', '1,235 s', '10.0 µs', '40 ns']);
  assert.deepEqual([12, 999_600, 2 ** 29].map(size).map(plain), ['12 B', '1.00 MB', '537 MB']);
});

void test('only one is singular, and a small share is not zero', () => {
  assert.deepEqual([count(1, 'call'), count(1200, 'call')].map(plain), ['1 call', '1,200 calls']);
  assert.deepEqual([0, 0.004, 0.5].map(percent), ['0%', '<1%', '50%']);
});

void test('zero is a figure, and what was not measured is a dash', () => {
  assert.deepEqual([orDash(0, ratio), orDash(null, ratio)], ['0.00×', '–']);
});

void test('a summary holds the parts that are present', () => {
  assert.deepEqual(partsOf(dotted('a', false, null, '', 'b')), ['a', 'b']);
});

void test('a scale takes any number of values, and keeps a bar within its box', () => {
  assert.equal(largest([null, ...Array.from({ length: 500_000 }, (_, i) => i)]), 499_999);
  assert.deepEqual(
    [extent(1, 4), extent(9, 4), extent(-1, 4), extent(1, 0)],
    ['25%', '100%', '0%', '0%'],
  );
});
