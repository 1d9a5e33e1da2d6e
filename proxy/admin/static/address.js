// All that the page shows is named in its address, after the #, so a link or a reload gives the same view.

export function address() {
  const text = location.hash.slice(1);
  return Object.fromEntries(new URLSearchParams(/^[^=]+$/.test(text) ? { id: text } : text));
}

export const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
export const link = (changes) => `#${query({ ...address(), ...changes })}`;

// Unlike setting location.hash, this never scrolls the page.
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

export function showIn(form) {
  for (const field of form.elements) if (field.name && field.name !== document.activeElement.name) field.value = address()[field.name] ?? "";
}

export const fieldsOf = (form) => Object.fromEntries(new FormData(form));
