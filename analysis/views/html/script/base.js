// What every part of the script uses. document.py joins the files into one, in the order that it lists.
// Names come from the traced program, so they reach the page only as text, and never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function button(text, action) {
  return Object.assign(element("button", "", text), { onclick: action });
}

const UNITS = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];
const unitFor = (ns) => UNITS.find(([size]) => ns >= size) ?? UNITS.at(-1);

function duration(ns) {
  const [size, unit] = unitFor(ns);
  return `${Number((ns / size).toPrecision(3))} ${unit}`;
}

// Returns whether a text has every word that is in the search box.
function matchesSearch(text) {
  const lower = text.toLowerCase();
  return byId("search").value.toLowerCase().split(/\s+/).every((word) => lower.includes(word));
}

// The style sheet hides what needs a script until now.
document.documentElement.classList.add("has-script");
