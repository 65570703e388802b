// Keeps the end of a growing log in view, unless the reader has scrolled away from it.

const NEAR_END = 8; // pixels

export class Scroller {
  #log;
  #following = true;
  #top = 0;

  constructor(log) {
    this.#log = log;
    log.onscroll = () => this.#noteScroll();
    new ResizeObserver(() => this.follow()).observe(log); // as when a phone's keyboard rises
  }

  follow() {
    if (this.#following) this.toEnd();
  }

  toEnd() {
    this.#following = true;
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#top = this.#log.scrollTop;
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#log;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END) this.#following = true;
    else if (scrollTop < this.#top) this.#following = false;
    this.#top = scrollTop;
  }
}
