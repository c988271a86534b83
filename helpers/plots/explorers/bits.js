// Given: `root`, which holds bits.html, and `data`. It rounds as numerics/formats.py does, but keeps
// an infinity where it can. A typed number stays a fraction of BigInts: a float would round it first.
const [input, formats, sum, problem] = ["number", "formats", "sum", "problem"].map((id) => root.getElementById(id));
const signBit = (f) => 2 ** (f.exponent_bits + f.mantissa_bits);

// The size is top / bottom, or else `special`, which is Infinity or NaN. Other text gives undefined.
function parse(typed) {
  const [, sign, rest] = typed.trim().toLowerCase().replaceAll("−", "-").match(/^([+-]?)(.*)$/s);
  const negative = sign === "-";
  if (/^(nan|inf|infinity|∞)$/.test(rest)) return { negative, special: rest === "nan" ? NaN : Infinity };
  const match = rest.match(/^(?=\.?\d)(\d*)(?:\.(\d*))?(?:e([+-]?\d+))?$/);
  if (!match) return undefined;
  const [, whole, decimals = "", exponent = 0] = match, digits = whole + decimals;
  // A number above 1e99 or below 1e-99 is out of every range, so it need not be larger or smaller.
  const power = Math.max(-99 - digits.length, Math.min(exponent - decimals.length, 99));
  const ten = (n) => 10n ** BigInt(Math.max(n, 0));
  return { negative, top: BigInt(digits) * ten(power), bottom: ten(-power) };
}

function advice(typed) {
  if (typed.includes(",")) return "A comma can mark decimals or thousands. Type 0.3 for 0,3 and 65504 for 65,504.";
  if (/^\W*0[xbo]/i.test(typed)) return "0x, 0b and 0o can start a number or a bit pattern. Type the number in decimal.";
  return `${typed.trim() ? "That is not a number yet. " : ""}Type one such as 0.3, -448, 1e-5, inf or nan.`;
}

// A stored value in decimal. Digits beyond the first `most` become "…", so none is ever rounded.
function text(x, most = Infinity) {
  if (!Number.isFinite(x)) return String(x);
  if (x === 0) return Object.is(x, -0) ? "-0" : "0";
  // Every stored value is a whole multiple of 2 ** -149, which is 5 ** 149 / 10 ** 149.
  const all = String(BigInt(Math.abs(x) * 2 ** 149) * 5n ** 149n), power = all.length - 150;
  const digits = all.replace(/0+$/, ""), plain = -5 < power && power < 12;
  const kept = "0".repeat(plain ? Math.max(-power, 0) : 0) + digits.slice(0, most);
  const point = plain ? Math.max(power, 0) + 1 : 1;
  const number = `${kept.slice(0, point).padEnd(point, "0")}.${kept.slice(point)}`.replace(/\.$/, "");
  return `${x < 0 ? "-" : ""}${number}${digits.length > most ? "…" : ""}${plain ? "" : `e${power}`}`;
}

function fields(f, code) {
  const steps = 2 ** f.mantissa_bits, rest = code % signBit(f);
  return { negative: code > rest, exponent: Math.floor(rest / steps), mantissa: rest % steps, steps };
}

function decode(f, code) {
  const { negative, exponent, mantissa, steps } = fields(f, code);
  let size = ((exponent ? 1 : 0) + mantissa / steps) * 2 ** (Math.max(exponent, 1) - f.bias);
  if (size > f.max) size = f.specials === "ieee" && mantissa === 0 ? Infinity : NaN;
  return negative ? -size : size;
}

// The code of the nearest value, with ties to even, and a remark on what happened to the number.
function encode(f, { negative, special, top, bottom }) {
  const sign = negative ? signBit(f) : 0, steps = 2 ** f.mantissa_bits;
  const infinity = signBit(f) - steps, ones = signBit(f) - 1;
  const largest = { ieee: infinity - 1, nan: ones - 1, none: ones }[f.specials];
  if (Number.isNaN(special)) return f.specials === "none" ? [null, "this format has no NaN"] : [sign + ones, "not a number"];
  if (special) return f.specials === "ieee" ? [sign + infinity, "exact"] : [sign + largest, "no infinity: clipped"];
  if (top > BigInt(f.max) * bottom) return [sign + largest, "overflow: clipped"];
  // Count in the format's smallest steps. Each higher exponent doubles the step.
  let exponent = 0;
  top <<= BigInt(f.bias - 1 + f.mantissa_bits);
  for (; top >= BigInt(2 * steps) * bottom; exponent++) bottom *= 2n;
  let count = top / bottom;
  if (2n * (top % bottom) + (count % 2n) > bottom) count++;
  const code = sign + exponent * steps + Number(count), error = count * bottom - top;
  if (!error) return [code, "exact"];
  if (!count) return [code, "underflow: lost"];
  const percent = Math.abs(Number((error * 10n ** 18n) / top)) / 1e16;
  return [code, `${percent < 1e-6 ? "under 0.000001" : Number(percent.toPrecision(2))}% error`];
}

// How the three fields make the value.
function explain({ f, code }) {
  const { negative, exponent, mantissa, steps } = fields(f, code), value = decode(f, code);
  const name = f.name.toUpperCase();
  if (!Number.isFinite(value)) return `${name} reserves these bits for ${value}.`;
  const fraction = `${negative ? "−" : "+"}(${exponent ? 1 : 0} + ${mantissa}/${steps})`;
  const why = exponent
    ? `The exponent bits spell ${exponent}, and the format subtracts its bias, ${f.bias}.`
    : "The exponent bits are all 0, so there is no leading 1.";
  const power = `2<sup>${Math.max(exponent, 1)} − ${f.bias}</sup>`;
  return `In ${name}: ${fraction} × ${power} = <b>${text(value)}</b>. ${why}`;
}

// Round the typed number to every format. The row that was clicked, if any, keeps its own bits.
function update(clicked) {
  const number = parse(input.value);
  problem.textContent = number ? "" : advice(input.value);
  input.ariaInvalid = !number;
  if (!number) return;
  for (const row of rows) {
    const [code, remark] = encode(row.f, number);
    if (row !== clicked) row.code = code;
    row.value.textContent = `${code === null ? "nothing" : text(decode(row.f, row.code), 12)} (${remark})`;
    const digits = row.code?.toString(2).padStart(row.buttons.length, "0");
    row.buttons.forEach((button, i) => {
      button.textContent = digits?.[i] ?? "–";
      button.ariaPressed = digits?.[i] === "1";
    });
  }
  sum.innerHTML = explain(clicked ?? rows.find((row) => row.f.name === "e4m3"));
}

const rows = data.formats.map((f) => {
  const box = formats.appendChild(document.createElement("div"));
  const name = f.name.toUpperCase(), count = 1 + f.exponent_bits + f.mantissa_bits;
  Object.assign(box, { id: f.name, className: "format", role: "toolbar", ariaLabel: name });
  box.style.borderColor = f.color;
  box.innerHTML = `<b>${name}</b><span></span><div class="bits">${"<button></button>".repeat(count)}</div>`;
  const row = { f, value: box.querySelector("span"), buttons: [...box.querySelectorAll("button")] };
  row.buttons.forEach((button, i) => {
    const field = i === 0 ? "sign" : i <= f.exponent_bits ? "exponent" : "mantissa";
    button.style.background = data.colors[field];
    button.ariaLabel = `${field}, bit ${count - 1 - i}`;
    button.tabIndex = i ? -1 : 0;
    button.onclick = () => {
      row.code = (row.code ^ (1 << (count - 1 - i))) >>> 0;
      input.value = text(decode(f, row.code));
      update(row);
    };
    button.onfocus = () => row.buttons.forEach((other) => (other.tabIndex = other === button ? 0 : -1));
    button.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      row.buttons[i + step]?.focus();
    };
  });
  return row;
});

for (const key of root.querySelectorAll(".field")) key.style.background = data.colors[key.textContent];
input.oninput = () => update();
input.value = data.value;
update();
