// The browser's two stores, which throw when they are full or when the user has blocked them.

function guarded(name) {
  return {
    get(key) {
      try {
        return window[name].getItem(`minivllm-${key}`);
      } catch {
        return null;
      }
    },

    // Returns whether the value was kept. Null removes the key.
    set(key, value) {
      try {
        if (value === null) window[name].removeItem(`minivllm-${key}`);
        else window[name].setItem(`minivllm-${key}`, value);
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const browserStore = guarded("localStorage");
export const tabStore = guarded("sessionStorage");
