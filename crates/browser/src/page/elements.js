// Describes a document as assistive technology would, and finds its elements again. It runs in a
// world of its own, so the page's scripts can neither see nor change it.
globalThis.bulkhead ??= (() => {
  const MAX_LINES = 5000, MAX_DEPTH = 200, MAX_NAME = 200, MAX_TEXT = 2000;
  const set = (words) => new Set(words.split(" "));
  const table = (pairs) => new Map(pairs.split(" ").map((pair) => pair.split(":")));
  const BY_TAG = table(
    "article:article aside:complementary blockquote:blockquote button:button dialog:dialog " +
    "fieldset:group footer:contentinfo form:form h1:heading h2:heading h3:heading h4:heading " +
    "h5:heading h6:heading header:banner hr:separator iframe:iframe frame:iframe img:img " +
    "li:listitem main:main meter:meter nav:navigation ol:list option:option p:paragraph " +
    "progress:progressbar select:combobox summary:button table:table td:cell textarea:textbox " +
    "th:columnheader tr:row ul:list");
  const BY_TYPE = table(
    "button:button checkbox:checkbox file:button image:button number:spinbutton radio:radio " +
    "range:slider reset:button search:searchbox submit:button");
  const NAMED_BY_CONTENT = set(
    "button checkbox heading link menuitem menuitemcheckbox menuitemradio option radio switch tab");
  const FIELDS = set("combobox searchbox slider spinbutton textbox");
  const ACTIVE = new Set([...NAMED_BY_CONTENT, ...FIELDS, "iframe", "treeitem"]);
  ACTIVE.delete("heading");
  const UNSEEN = set("head noscript script style template");
  // Their parts are typed in an order that depends on the locale, so their value is set.
  const PICKED = set("color date datetime-local month range time week");

  const numbers = new WeakMap(), elements = new Map();
  const tidy = (text, most) => {
    const whole = (text ?? "").replace(/\s+/g, " ").trim();
    return (whole.length > most ? whole.slice(0, most) + "…" : whole).toWellFormed();
  };
  const childrenOf = (node) => {
    const assigned = node.assignedNodes?.() ?? [];
    return assigned.length ? assigned : [...(node.shadowRoot ?? node).childNodes];
  };
  const isEditor = (node) => node.isContentEditable && !node.parentElement?.isContentEditable;

  function isHidden(node) {
    if (UNSEEN.has(node.localName) || node.getAttribute("aria-hidden") === "true") return true;
    const { display } = getComputedStyle(node);
    if (display === "contents" || node.closest("select:not([size]) *")) return display === "none";
    return !node.checkVisibility();
  }

  function roleOf(node) {
    const given = tidy(node.getAttribute("role"), 40).split(" ")[0].replace(/[^a-z-]/g, "");
    if (given) return ["none", "presentation", "generic"].includes(given) ? "" : given;
    if (node.localName === "input") return BY_TYPE.get(node.type) ?? "textbox";
    if (node.localName === "a") return node.hasAttribute("href") ? "link" : "";
    if (node.localName === "img" && node.getAttribute("alt") === "") return "";
    return isEditor(node) ? "textbox" : BY_TAG.get(node.localName) ?? "";
  }

  function contentOf(node, but, depth = 0) {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    if (node.nodeType !== Node.ELEMENT_NODE || node === but || depth > MAX_DEPTH) return "";
    if (depth && isHidden(node)) return "";
    const text = node.getAttribute("aria-label") ?? node.getAttribute("alt") ??
      childrenOf(node).map((child) => contentOf(child, but, depth + 1)).join("");
    return getComputedStyle(node).display === "inline" ? text : ` ${text} `;
  }

  function nameOf(node, role) {
    const of = (labels) => [...labels].map((it) => (it ? contentOf(it, node) : "")).join(" ");
    const ids = node.getAttribute("aria-labelledby")?.split(/\s+/) ?? [];
    const isButton = node.localName === "input" && role === "button" && node.type !== "file";
    const sources = [
      () => of(ids.map((id) => node.getRootNode().getElementById(id))),
      () => node.getAttribute("aria-label"),
      () => of(node.labels ?? []),
      () => node.getAttribute("alt"),
      () => (isButton ? node.value || node.type : ""),
      () => (NAMED_BY_CONTENT.has(role) ? contentOf(node) : ""),
      () => node.getAttribute("title") || node.getAttribute("placeholder"),
    ];
    return sources.reduce((name, source) => name || tidy(source(), MAX_NAME), "");
  }

  function statesOf(node, role) {
    const aria = (name) => node.getAttribute(`aria-${name}`) === "true";
    const value = node.type === "password" ? "•".repeat(node.value.length)
      : node.selectedOptions ? [...node.selectedOptions].map((it) => it.label).join(", ")
      : node.value ?? node.innerText;
    const shown = FIELDS.has(role) && tidy(String(value ?? ""), MAX_TEXT);
    return [
      role === "heading" && `level=${parseInt(node.getAttribute("aria-level") ?? node.localName[1]) || 2}`,
      (node.checked === true || aria("checked")) && "checked",
      (node.selected === true || aria("selected")) && "selected",
      (aria("expanded") || node.matches("details[open] > summary")) && "expanded",
      aria("pressed") && "pressed",
      (node.matches(":disabled") || aria("disabled")) && "disabled",
      shown && `value=${JSON.stringify(shown)}`,
      node.matches("a[href]") && `url=${JSON.stringify(tidy(node.getAttribute("href"), MAX_NAME))}`,
    ].filter(Boolean).map((state) => ` [${state}]`).join("");
  }

  // New elements are numbered from after `last`.
  function describe(last) {
    const lines = [];
    let pending = "";
    const add = (depth, text, number = null, is_frame = false) => lines.push({ depth, text, number, is_frame });
    const flush = (depth) => {
      const text = tidy(pending, MAX_TEXT);
      if (text) add(depth, `text ${JSON.stringify(text)}`);
      pending = "";
    };
    function visit(node, depth, nesting, outer, isNamed) {
      if (lines.length >= MAX_LINES || nesting > MAX_DEPTH) return;
      if (node.nodeType === Node.TEXT_NODE && !isNamed && outer.visibility === "visible") pending += node.data;
      if (node.nodeType !== Node.ELEMENT_NODE || isHidden(node)) return;
      const style = getComputedStyle(node), isVisible = style.visibility === "visible";
      const isHandled = node.hasAttribute("onclick") || (node.hasAttribute("tabindex") && node.tabIndex >= 0) ||
        (style.cursor === "pointer" && outer.cursor !== "pointer");
      const role = isVisible ? roleOf(node) || (isHandled ? "generic" : "") : "";
      const isBlock = role || style.display !== "inline" || node.localName === "br";
      if (isBlock) flush(depth);
      if (role) {
        const name = nameOf(node, role), isActive = ACTIVE.has(role) || isHandled;
        if (isActive && !numbers.has(node)) numbers.set(node, ++last);
        if (isActive) elements.set(numbers.get(node), new WeakRef(node));
        const text = role + (name && ` ${JSON.stringify(name)}`) + statesOf(node, role);
        add(depth++, text, numbers.get(node), role === "iframe");
      }
      const isSaid = isNamed || NAMED_BY_CONTENT.has(role) || FIELDS.has(role) || role === "iframe" ||
        node.matches("details:not([open])");
      for (const child of childrenOf(node)) visit(child, depth, nesting + 1, style, isSaid);
      if (isBlock) flush(depth);
    }
    if (document.documentElement) visit(document.documentElement, 0, 0, {}, false);
    if (lines.length >= MAX_LINES) add(0, `(the rest is left out after ${MAX_LINES} lines)`);
    return lines;
  }

  function element(number) {
    const node = elements.get(number)?.deref();
    if (!node?.isConnected) throw `e${number} is no longer on the page; take a new snapshot`;
    if (node.matches(":disabled")) throw `e${number} is disabled`;
    return node;
  }

  function announce(node) {
    for (const name of ["input", "change"]) node.dispatchEvent(new Event(name, { bubbles: true }));
  }

  function choose(number) {
    const option = element(number), list = option.localName === "option" && option.closest("select");
    if (!list) return false;
    option.selected = !(list.multiple && option.selected);
    announce(list);
    return true;
  }

  function reveal(number) {
    element(number).scrollIntoView({ block: "center", inline: "center", behavior: "instant" });
    return true;
  }

  // A click on something that lies over the element would do what was not asked for.
  function uncovered(number, [x, y]) {
    const node = element(number), top = node.getRootNode().elementFromPoint(x, y);
    if (top && [node, ...(node.labels ?? [])].some((it) => it.contains(top))) return [x, y];
    if (top && top === node.getRootNode().host) return [x, y];
    throw top ? `e${number} is covered by <${top.localName}> ${JSON.stringify(tidy(contentOf(top), 60))}`
      : `e${number} is outside the window`;
  }

  function middle(number) {
    const node = element(number), isRoomy = (box) => box.width > 1 && box.height > 1;
    const boxes = [node, ...(node.labels ?? [])].flatMap((it) => [...it.getClientRects()]);
    const box = boxes.find(isRoomy);
    if (!box) throw `e${number} takes no room on the page`;
    const within = (start, end, size) => (Math.max(start, 0) + Math.min(end, size)) / 2;
    return uncovered(number, [within(box.left, box.right, innerWidth), within(box.top, box.bottom, innerHeight)]);
  }

  // A point in a frame, as it is in the document that holds the frame.
  function through(number, [x, y]) {
    const frame = element(number), box = frame.getBoundingClientRect(), style = getComputedStyle(frame);
    return uncovered(number, [
      x + box.left + frame.clientLeft + parseFloat(style.paddingLeft),
      y + box.top + frame.clientTop + parseFloat(style.paddingTop),
    ]);
  }

  // Selects what a field holds. Returns the keys to press, or null if the field has its value.
  function begin(number, text) {
    const node = element(number), isInput = node.localName === "input";
    const takesText = node.localName === "textarea" || (isInput && FIELDS.has(BY_TYPE.get(node.type) ?? "textbox"));
    if (!(takesText && !node.readOnly) && !node.isContentEditable) {
      throw `e${number} takes no text` + (node.localName === "select" ? "; click one of its options" : "");
    }
    node.focus();
    if (isInput && PICKED.has(node.type)) {
      node.value = text;
      if (node.value !== text.toLowerCase() && node.value !== text) throw `that is no value for a ${node.type} field`;
      announce(node);
      return null;
    }
    if (takesText) node.select();
    else getSelection().selectAllChildren(node);
    // In a field of one line, a line end would submit the form.
    return isInput ? text.replace(/\n/g, " ") : text;
  }

  const functions = { describe, choose, reveal, middle, through, begin };
  function call(name, values) {
    try {
      return JSON.stringify({ Ok: functions[name](...values) });
    } catch (error) {
      return JSON.stringify({ Err: String(error).toWellFormed() });
    }
  }
  return { call, element };
})()
