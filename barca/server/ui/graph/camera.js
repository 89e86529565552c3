// Pan and zoom. It transforms one element directly, so that dragging redraws nothing.

const [LEAST, MOST] = [0.04, 2];
const READABLE = 0.72;
const CLOSE = 0.85;
const FAR = 0.55; // below this, a card shows only its name, and larger
const MARGIN = 36;
const DRAG = 4;

export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  #size = null;
  #steered = false; // the user has moved it, so it no longer fits itself to the window
  #followed = null;
  #pointers = new Map();
  #dragged = false;

  attach(stage) {
    this.stage = stage;
    this.observer?.disconnect();
    this.observer = new ResizeObserver(() => this.#settle(true));
    this.observer.observe(stage);
    stage.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    stage.addEventListener("pointerdown", (event) => this.#press(event));
    stage.addEventListener("pointermove", (event) => this.#move(event));
    for (const end of ["pointerup", "pointercancel"]) {
      stage.addEventListener(end, (event) => this.#pointers.delete(event.pointerId));
    }
    stage.addEventListener("click", (event) => this.#dragged && event.detail && event.stopPropagation(), true);
  }

  /** `size` is the whole graph's, and `followed` a box that has to be in view. */
  frame(size, followed) {
    if (size === this.#size && followed === this.#followed) return;
    const same = size === this.#size;
    [this.#size, this.#followed] = [size, followed];
    if (followed && this.scale < FAR) this.#closeIn(followed);
    this.#settle(same);
  }

  /** Treats the next graph as a new one, and not as this one rearranged. */
  forget() {
    this.#steered = false;
  }

  fit() {
    this.#steered = true;
    this.#fit(LEAST);
    this.#apply(true);
  }

  zoom(factor, atX = this.stage.clientWidth / 2, atY = this.stage.clientHeight / 2) {
    const scale = Math.min(MOST, Math.max(LEAST, this.scale * factor));
    const ratio = scale / this.scale;
    this.scale = scale;
    this.pan((atX - this.x) * (1 - ratio), (atY - this.y) * (1 - ratio));
  }

  pan(right, down) {
    const { clientWidth, clientHeight } = this.stage;
    const leashed = (value, room, length) => Math.min(room - MARGIN, Math.max(MARGIN - length * this.scale, value));
    this.#steered = true;
    this.x = leashed(this.x + right, clientWidth, this.#size.width);
    this.y = leashed(this.y + down, clientHeight, this.#size.height);
    this.#apply();
  }

  centre(x, y) {
    this.pan(
      this.stage.clientWidth / 2 - x * this.scale - this.x,
      this.stage.clientHeight / 2 - y * this.scale - this.y,
    );
  }

  /** Along each axis on which the box is not wholly in view, centres it as far as the graph's edge allows. */
  reveal({ x, y, width, height }) {
    const moved = (offset, start, length, whole, room) => {
      [start, length, whole] = [start, length, whole].map((each) => each * this.scale);
      if (offset + start >= 8 && offset + start + length <= room - 8) return offset;
      return within(Math.max(MARGIN, (room - length) / 2) - start, whole, room);
    };
    this.x = moved(this.x, x, width, this.#size.width, this.stage.clientWidth);
    this.y = moved(this.y, y, height, this.#size.height, this.stage.clientHeight);
    this.#apply(true);
  }

  #closeIn({ x, y }) {
    this.x += x * (this.scale - CLOSE);
    this.y += y * (this.scale - CLOSE);
    this.scale = CLOSE;
  }

  /** The panel opening beside the same graph must not shrink it, and moves it only if all of it still fits. */
  #settle(same) {
    if (!this.#size || !this.stage.clientWidth) return;
    const spare = this.stage.clientWidth - this.#size.width * this.scale;
    if (!this.#steered && !(same && this.#followed)) this.#fit(READABLE);
    else if (!this.#steered && spare > 0) this.x = spare / 2;
    this.#apply(same);
    if (this.#followed) this.reveal(this.#followed);
  }

  /** A graph that is too large at `least` is shown from its first box. */
  #fit(least) {
    const [{ width, height, boxes }, { clientWidth, clientHeight }] = [this.#size, this.stage];
    const fitting = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height);
    this.scale = Math.max(least, Math.min(1.1, fitting));
    const place = (room, length, first) => {
      const offset = MARGIN + first * this.scale < room - MARGIN ? MARGIN : room / 2 - first * this.scale;
      return within(offset, length * this.scale, room);
    };
    this.x = place(clientWidth, width, boxes[0].x + boxes[0].width / 2);
    this.y = place(clientHeight, height, boxes[0].y + boxes[0].height / 2);
  }

  /** The minimap shows the part that is in view, and hides when all is. */
  #apply(gliding = false) {
    const { stage, scale } = this;
    const world = stage.firstChild.style;
    world.transitionDuration = gliding && stage.dataset.placed ? "" : "0s";
    requestAnimationFrame(() => requestAnimationFrame(() => (stage.dataset.placed = "yes")));
    const [x, y] = [Math.round(this.x), Math.round(this.y)];
    world.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    stage.dataset.distance = scale < FAR ? "far" : "near";
    const [width, height] = [this.#size.width * scale, this.#size.height * scale];
    const seen = {
      left: -x / width,
      top: -y / height,
      width: stage.clientWidth / width,
      height: stage.clientHeight / height,
    };
    const map = stage.parentElement?.querySelector(".minimap");
    if (!map) return;
    map.hidden = seen.left <= 0 && seen.top <= 0 && seen.left + seen.width >= 1 && seen.top + seen.height >= 1;
    for (const [name, share] of Object.entries(seen)) map.lastChild.style[name] = `${share * 100}%`;
  }

  #wheel(event) {
    event.preventDefault();
    const unit = event.deltaMode ? 16 : 1;
    if (event.ctrlKey || event.metaKey) {
      this.#zoomAt(Math.exp(-Math.max(-25, Math.min(25, event.deltaY * unit)) / 100), event.clientX, event.clientY);
    } else {
      this.pan(-event.deltaX * unit, -event.deltaY * unit);
    }
  }

  #zoomAt(factor, clientX, clientY) {
    const { left, top } = this.stage.getBoundingClientRect();
    this.zoom(factor, clientX - left, clientY - top);
  }

  #press(event) {
    if (event.button) return;
    this.#dragged = false;
    this.#pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  }

  #move({ pointerId, buttons, clientX: x, clientY: y }) {
    if (!buttons) this.#pointers.delete(pointerId); // it was let go outside the stage
    const before = this.#pointers.get(pointerId);
    if (!before || (!this.#dragged && Math.hypot(x - before.x, y - before.y) < DRAG)) return;
    this.#dragged = true;
    this.stage.setPointerCapture(pointerId);
    this.#pointers.set(pointerId, { x, y });
    const [, other] = [...this.#pointers].find(([id]) => id !== pointerId) ?? [];
    if (!other) return this.pan(x - before.x, y - before.y);
    const apart = (point) => Math.max(1, Math.hypot(point.x - other.x, point.y - other.y));
    this.#zoomAt(apart({ x, y }) / apart(before), other.x, other.y);
  }
}

/** The nearest offset that leaves no blank beside a graph of this length, or else centres it. */
function within(offset, length, room) {
  return length <= room ? (room - length) / 2 : Math.max(room - length - MARGIN, Math.min(MARGIN, offset));
}
