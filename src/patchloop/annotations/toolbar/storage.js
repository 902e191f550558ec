// JSON values in web storage, under a key prefix for this server.

class PrefixedStorage {
  #prefix = `patchloop:1:${SERVER_URL}:`;
  // Values that web storage rejected because it is blocked or full. They last until page unload.
  #fallback = new Map();
  #storageName;

  constructor(storageName) {
    this.#storageName = storageName;
  }

  getItem(key) {
    return (
      this.#fallback.get(key) ??
      this.#tryAccess((storage) => JSON.parse(storage.getItem(this.#prefix + key)))
    );
  }

  setItem(key, value) {
    this.removeItem(key);
    const isStored = this.#tryAccess((storage) => {
      storage.setItem(this.#prefix + key, JSON.stringify(value));
      return true;
    });
    if (!isStored) this.#fallback.set(key, value);
  }

  removeItem(key) {
    this.#fallback.delete(key);
    this.#tryAccess((storage) => storage.removeItem(this.#prefix + key));
  }

  listKeys(keyPrefix) {
    return (this.#tryAccess(Object.keys) ?? [])
      .filter((key) => key.startsWith(this.#prefix))
      .map((key) => key.slice(this.#prefix.length))
      .concat([...this.#fallback.keys()])
      .filter((key) => key.startsWith(keyPrefix))
      .sort();
  }

  // Returns undefined on an error. If storage is blocked, even `window.localStorage` throws.
  #tryAccess(operation) {
    try {
      return operation(window[this.#storageName]);
    } catch {
      return undefined;
    }
  }
}

const persistentStorage = new PrefixedStorage("localStorage");
const tabStorage = new PrefixedStorage("sessionStorage");
