// Given: `root`, which holds memory.html, and `data`. The arithmetic is that of analysis/memory.py.
const STOPS = {
  width: [128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 8192],
  layers: [1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80],
  context: [128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768],
  batch: [1, 2, 4, 8, 16, 32, 64, 128, 256],
  vocabulary: [256, 8192, 32000, 50257, 128256, 151936],
};
// The peak is at one of these. Each gives the number of layers that backward has still to finish.
const MOMENTS = {
  "Backward starts": () => shape.layers,
  "Backward has one layer left": () => 1,
  "Backward ends": () => 0,
};
const shape = { ...data.shape };
const total = (parts) => Object.values(parts).reduce((a, b) => a + b);
const number = (x, digits = 0) =>
  x.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const gib = (bytes) => number(bytes / 2 ** 30, 2);

// The bytes of each part, with `left` layers to go.
function parts({ width, layers, context, batch, vocabulary }, keeps, left) {
  const layer = 12 * width ** 2, tokens = batch * context, stream = tokens * width;
  const weights = layers * layer + (vocabulary + context) * width;
  return {
    "master weights": 4 * weights,
    "optimizer state": keeps.moments * weights,
    "weight copies": keeps.copies * layer * left,
    gradients: 4 * (weights - layer * left),
    "saved activations": keeps.saved * stream * left,
    scratch: Math.max(keeps.scratch * stream, 10 * tokens * vocabulary) + data.workspaces,
  };
}

function update() {
  const names = Object.keys(data.cases), colors = Object.entries(data.colors);
  const moments = Object.values(MOMENTS).map((left) => names.map((name) => parts(shape, data.cases[name], left())));
  const peaks = names.map((_, i) => Math.max(...moments.map((cases) => total(cases[i]))));
  const bar = (bytes, i) => {
    const width = (part) => (100 * bytes[part]) / Math.max(...peaks);
    const segments = colors.map(([part, color]) => `<span style="width: ${width(part)}%; background: ${color}"></span>`);
    const size = gib(total(bytes)), label = total(bytes) === peaks[i] ? `<b>peak ${size}</b>` : size;
    return `<span class="case">${names[i]}<span class="bar">${segments.join("")}</span><span>${label}</span></span>`;
  };
  root.querySelectorAll(".bars").forEach((box, m) => (box.innerHTML = moments[m].map(bar).join("")));
  const picked = root.querySelector(":checked").value;
  const lines = colors.map(([part, color]) => {
    const cells = moments[picked].map((bytes) => `<td>${gib(bytes[part])}</td>`).join("");
    return `<tr><th><i style="background: ${color}"></i>${part}</th>${cells}</tr>`;
  });
  const heads = names.map((name) => `<th>${name}</th>`).join("");
  root.querySelector("table").innerHTML =
    `<caption>${Object.keys(MOMENTS)[picked]}</caption><thead><th>GiB</th>${heads}</thead><tbody>${lines.join("")}`;
  const saving = 100 * (1 - peaks[1] / peaks[0]);
  root.querySelector("#saving").innerHTML =
    `With ${number(shape.batch * shape.context)} tokens a step, the fused FP8 block's peak is ` +
    `<strong>${number(Math.abs(saving), 1)}% ${saving < 0 ? "higher" : "lower"}</strong> than BF16's peak.`;
}

const choice = (name, m) =>
  `<label><input type="radio" name="moment" value="${m}" ${m ? "" : "checked"}> ${name}<span class="bars"></span></label>`;
Object.assign(root.querySelector("#moments"), { innerHTML: Object.keys(MOMENTS).map(choice).join(""), oninput: update });

for (const [name, stops] of Object.entries(STOPS)) {
  const slider = root.getElementById(name);
  slider.max = stops.length - 1;
  slider.value = stops.indexOf(shape[name]);
  slider.oninput = () => {
    shape[name] = stops[slider.value];
    slider.nextElementSibling.value = slider.ariaValueText = number(shape[name]);
    update();
  };
  slider.oninput();
}
