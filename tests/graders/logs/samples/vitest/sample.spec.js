test("passes", () => {});
test("fails", () => expect(1).toBe(2));
test.skip("skips", () => {});
test("is slow", () => new Promise((done) => setTimeout(done, 400)));
describe("suite", () => {
  test("case 1", () => {});
  test("case 2", () => expect(1).toBe(2));
  test("issue 42", () => {});
});
let tries = 0;
test("is retried", { retry: 2 }, () => expect(tries++).toBe(1));
